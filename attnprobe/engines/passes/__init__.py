"""Forward passes that share caches between prompts, and record attention."""
