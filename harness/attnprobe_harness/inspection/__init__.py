"""Measures the attention on quoted parts of a user's own chat, for `attnprobe inspect`."""
