"""Reads what users type into suite and models files, and explains each mistake."""
