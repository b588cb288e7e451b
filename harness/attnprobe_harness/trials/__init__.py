"""What a trial is, before any model is called: its cell, its arm and its context."""
