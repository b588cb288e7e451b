"""What a user may set in `explain`. It imports little, so that --help can name the defaults."""

import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from operator import index
from typing import Any, Self, SupportsInt

from attnprobe_harness.errors import InputError

CELLS = 3
DOSES = (1.0, 2.0, 3.0, 5.0, 8.0)
MAX_DOSES = 50
Heads = tuple[tuple[int, int], ...]  # each one's layer, and its number there


@dataclass(frozen=True, slots=True)
class Settings:
    rules: tuple[str, ...] = ()  # none is all
    cells: int = CELLS
    doses: tuple[float, ...] = DOSES
    heads: int | Heads | None = None  # how many, or which

    @classmethod
    def of(
        cls,
        rules: str | Sequence[str] | None,
        cells: int,
        doses: Sequence[float] | None,
        heads: int | Sequence[Sequence[int]] | None,
    ) -> Self:
        heads = (
            None
            if heads is None
            else int(heads)
            if isinstance(heads, SupportsInt) and not isinstance(heads, Sized)
            else as_heads(heads)
        )
        if cells < 1 or (isinstance(heads, int) and heads < 1):
            raise InputError("The numbers of cells and of heads must be 1 or more.")
        # 0 always runs.
        biases = sorted({float(dose) for dose in (DOSES if doses is None else doses)} - {0.0})
        if len(biases) > MAX_DOSES or not all(map(math.isfinite, biases)):
            raise InputError(f"Give up to {MAX_DOSES} doses, each a finite number such as 3.")
        return cls((rules,) if isinstance(rules, str) else tuple(rules or ()), cells, tuple(biases), heads)


def as_heads(given: Any) -> Heads:
    """A list of pairs, one pair, or a table with the columns layer and head."""
    try:
        rows = list(given[["layer", "head"]].to_numpy() if hasattr(given, "columns") else given)
        pairs = rows if rows and isinstance(rows[0], Iterable) else [rows]
        return tuple(sorted({(index(layer), index(head)) for layer, head in pairs}))
    except (TypeError, ValueError, KeyError):
        raise InputError("heads should be pairs of a layer and a head, such as [(7, 3), (9, 0)].") from None
