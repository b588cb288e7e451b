"""Prompts whose length and position are exact to the token."""
