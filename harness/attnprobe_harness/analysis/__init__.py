"""Turns a run's tables of trials into verdicts, scores and advice. Nothing here calls a model or writes a file."""
