"""`attnprobe draft`: writes a suite from a system prompt, with a rule for each of its policies."""
