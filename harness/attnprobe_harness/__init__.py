"""Trials on any model. Internal: users import from `attnprobe`."""
