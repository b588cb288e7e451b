"""Confidence intervals and significance tests on plain arrays. docs/statistics.md gives their formulas."""
