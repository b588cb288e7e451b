"""The run folder. All SQL is here."""
