"""Computes a rule's scores, cliffs and placement advice from its grids. `rule.run_findings` is the entry point."""
