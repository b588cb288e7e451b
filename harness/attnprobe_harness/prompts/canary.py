from random import Random

from attnprobe_harness.hashing import seed_from

# No vowels, so that a canary is never a word, and nothing that reads as a digit.
LETTERS = "BCDFGHJKMNPQRTVWXZ"


def canary(seed: int, repeat: int) -> str:
    """A code such as KV4821: too rare to guess or to meet in filler, and short enough to copy."""
    random = Random(seed_from("canary", seed, repeat))
    return "".join(random.sample(LETTERS, 2)) + str(random.randrange(1000, 10_000))
