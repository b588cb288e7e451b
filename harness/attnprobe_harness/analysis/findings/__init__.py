"""From a map to a decision: scores, cliffs and advice."""
