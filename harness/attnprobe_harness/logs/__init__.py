"""Conversations as people log them, brought to one form: OpenAI's messages, with text as their content."""
