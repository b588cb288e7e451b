"""From logits to a finished reply."""
