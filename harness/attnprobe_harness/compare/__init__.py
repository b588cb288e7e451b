"""`attnprobe compare`, which ranks several models on the same sample of a suite. Start at `model_comparison`."""
