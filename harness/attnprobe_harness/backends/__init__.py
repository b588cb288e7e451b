"""The interface that every model implements, and the backends for served models and for logged replies."""
