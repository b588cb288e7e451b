"""Planning a sweep, running it, and the folder that holds it."""
