"""The backend for models behind a chat API, with one module for each provider's format."""
