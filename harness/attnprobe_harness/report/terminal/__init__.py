"""The findings as terminal tables."""
