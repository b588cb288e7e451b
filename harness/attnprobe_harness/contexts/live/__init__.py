"""Live conversations: the user's messages come from a log, and the assistant's are those of the model under test.

`source.py` plans the cases before any reply exists, and `dialogue.py` holds one conversation as it then unfolds.
"""
