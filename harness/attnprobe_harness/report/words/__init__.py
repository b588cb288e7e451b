"""Puts a rule's findings into the sentences that the terminal, the page and summary.json share."""
