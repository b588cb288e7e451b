"""Builds report.html, which is one file that needs no network."""
