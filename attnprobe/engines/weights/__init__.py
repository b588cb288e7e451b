"""Describes and loads a checkpoint, and makes room for it."""
