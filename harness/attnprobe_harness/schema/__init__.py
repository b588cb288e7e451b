"""Reads the files that users write into schemas. Unknown keys are errors."""
