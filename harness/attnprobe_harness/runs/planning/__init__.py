"""Decides which trials to run, and builds their requests."""
