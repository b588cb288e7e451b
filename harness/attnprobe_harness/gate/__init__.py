"""The release gate, which turns a run into passed, failed or undecided. `decision.gate` is the entry point."""
