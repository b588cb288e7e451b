"""Whether a rule holds, fails or is undecided, and why."""
