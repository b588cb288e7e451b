"""The schemas of the two files that users write: the suite, and the models file."""
