"""Runs the command line for `python -m attnprobe`, as `accelerate launch -m attnprobe` does."""

from attnprobe.cli import main

main()
