"""Decides whether a rule holds, fails or is undecided, and why. `rule.rule_verdict` is the entry point."""
