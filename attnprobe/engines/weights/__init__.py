"""Describes a checkpoint, chooses its device and dtype, and loads it with memory left for the KV cache."""
