"""What `attnprobe fix` aims at, what it tries, and how a candidate is judged."""
