"""Parses a reply, applies its rule's check, and decides whether the reply obeyed and whether a cell holds."""
