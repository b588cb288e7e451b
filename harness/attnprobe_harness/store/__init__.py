"""Reads and writes the run folder. All of the project's SQL is in this package."""
