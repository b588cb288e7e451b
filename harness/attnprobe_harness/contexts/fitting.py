"""Finds how much of a conversation fits a length. Each try renders the whole prompt, so it takes few of them."""

from collections.abc import Callable

GUESSES = 8  # after so many it halves the range, since one huge message misleads every guess
MOST_GROWTH = 8  # so that a long conversation is not rendered far past the length


def how_many_fit(count: int, size: Callable[[int], int], limit: int) -> int:
    """Of `count` prompts that grow, those within `limit`. It guesses as if they grew evenly."""
    if not count or (first := size(0)) > limit:
        return 0
    low, high, at, found, tries = 0, count, 0, first, 0  # `low` fits, and `high` does not
    while high - low > 1:
        slope, tries = (found - first) / at if at else 0, tries + 1
        guess = at + int((limit - found) // slope) if slope > 0 and tries <= GUESSES else (low + high) // 2
        at = max(min(guess, high - 1, MOST_GROWTH * (low + 1)), low + 1)
        low, high = (at, high) if (found := size(at)) <= limit else (low, at)
    return high
