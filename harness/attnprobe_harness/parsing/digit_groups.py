"""Tells a list of numbers from one number with a thousands separator: 262,144 could be either."""

import re
from collections.abc import Sequence
from itertools import pairwise

GRID_STEP = 50  # People choose multiples of this for a short grid, and nobody asks for 200,400 tokens.


def split_number(items: Sequence[str], separator: str = ",") -> str | None:
    """Return why the items may hold one number that was split, or None if they are plainly separate values.

    The items were typed with nothing but the `separator` between them.
    """
    for first, second in pairwise(items):
        if not re.fullmatch(r"[1-9]\d{0,2},\d{3}( ?tokens?)?", f"{first},{second}", re.IGNORECASE):
            continue
        # In 64,128,256 the comma plainly parts values, but 0,1,500 may still hold 1,500.
        in_a_series = len(items) > 2 and len(first) > 1 and _ascends(items)
        is_a_window = int(first + second[:3]) % 1024 == 0  # 65,536 may stand in an ascending series too.
        if is_a_window or not (in_a_series or is_round_pair(first, second)):
            return ambiguity(first, second, separator)
    return None


def is_round_pair(first: str, second: str) -> bool:
    return _ascends([first, second]) and all(
        item.isdecimal() and int(item) % GRID_STEP == 0 for item in (first, second)
    )


def ambiguity(first: str, second: str, separator: str = ",") -> str:
    typed, joined = f"{first}{separator}{second}", f"{first}{second}"
    if second.startswith("0"):
        return f"{typed} looks like one number that a list splits in two. Write {joined}, not {typed}."
    return (
        f"{typed} is ambiguous. Write {joined} if you mean one number, or {first}, {second} with a space "
        "after the comma if you mean two."
    )


def _ascends(items: Sequence[str]) -> bool:
    """An item with a unit, such as 8k or max, counts as larger than any number of three digits."""
    values = [int(item) if re.fullmatch(r"\d{1,3}", item) else 1000 + at for at, item in enumerate(items)]
    return all(earlier < later for earlier, later in pairwise(values))


def split_list(text: str) -> list[str]:
    """Split values that were typed on one line. Raises ValueError where that could split a number."""
    for separator in (",", " "):
        for run in re.findall(rf"\w+(?:{separator}\w+)+", text):
            if doubt := split_number(run.split(separator), separator):
                raise ValueError(doubt)
    return [item for item in re.split(r"[,;]\s*|\s+(?!tokens?\b|\s)", text.strip()) if item]
