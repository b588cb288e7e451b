"""Engines that hold the weights, as backends of the harness."""
