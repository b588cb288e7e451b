"""The schemas of the files that users write."""
