"""Whether lost attention is the cause of lost adherence. docs/explain.md has the method."""
