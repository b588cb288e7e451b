"""What a user may set in `explain`. It imports little, so that --help can name the defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from attnprobe_harness.errors import InputError

CELLS = 3
DOSES = (1.0, 2.0, 3.0, 5.0, 8.0)
MAX_DOSES = 50


@dataclass(frozen=True, slots=True)
class Settings:
    rules: tuple[str, ...] = ()  # none is all
    cells: int = CELLS
    doses: tuple[float, ...] = DOSES
    heads: int | None = None

    @classmethod
    def of(
        cls, rules: str | Sequence[str] | None, cells: int, doses: Sequence[float] | None, heads: int | None
    ) -> Self:
        if cells < 1 or (heads is not None and heads < 1):
            raise InputError("The numbers of cells and of heads must be 1 or more.")
        # 0 always runs.
        biases = sorted({float(dose) for dose in (DOSES if doses is None else doses)} - {0.0})
        if len(biases) > MAX_DOSES or not all(map(math.isfinite, biases)):
            raise InputError(f"Give up to {MAX_DOSES} doses, each a finite number such as 3.")
        return cls((rules,) if isinstance(rules, str) else tuple(rules or ()), cells, tuple(biases), heads)
