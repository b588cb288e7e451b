"""Figures, tables and summary.json. None of it needs a model."""
