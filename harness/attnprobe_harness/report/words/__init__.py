"""Numbers and findings in words, shared by every form of the report."""
