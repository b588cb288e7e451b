"""Intervals and tests. They take arrays, and know nothing of runs."""
