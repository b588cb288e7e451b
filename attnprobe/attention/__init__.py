"""Attention mass on spans of a prompt, without the n × n matrix. Needs only torch and transformers."""
