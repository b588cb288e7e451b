"""Reruns of a sweep's trials, and of users' own prompts, with the attention in view."""
