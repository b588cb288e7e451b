"""Fixes: the kinds of change that help a model keep a rule, and the search that finds and validates one."""
