"""Presents a run's findings in the terminal, report.html, figures and summary.json. None of it needs a model."""
