"""Models behind a chat API."""
