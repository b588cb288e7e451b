"""A run as tables, and those tables as files or in a database."""
