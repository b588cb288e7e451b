"""Reads logged conversations of any known format into one form: OpenAI's chat messages, with text as content.

`loading.read_logs` is the entry point, and `formats` has one reader for each format.
"""
