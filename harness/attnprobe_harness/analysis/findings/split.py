"""Splits the fall of a rule's attention into what the filler took and what the rule lost to all else.

In one head, let m be the rule's mass and f the filler's. Then m = (1 − f) × r, where r is the rule's share of what the
filler leaves. So log m falls by exactly the fall of log(1 − f), which is crowding, plus that of log r.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attnprobe_harness.analysis.cells import CellResult, rows_by_cell
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.errors import InputError
from attnprobe_harness.trials.arms.core import SWEEP

Tensors = Callable[[str], dict[str, NDArray[Any]]]  # a measurement's, as `load_attention` gives them
Logs = NDArray[np.float64]  # [2, layers, heads]: of m, and of 1 − f. NaN where a head cannot see the rule


@dataclass(frozen=True, slots=True)
class Split:
    """How many times smaller the mass is than in the reference: `fall` is `crowding` × `fading`."""

    fall: float
    crowding: float
    fading: float


def splits(maps: list[ResultGrid], trials: pd.DataFrame, tensors: Tensors) -> dict[CellResult, Split]:
    """`trials` are one rule's. Each head weighs as much as it gives the rule in the reference."""
    measured = trials[trials["attention_mass"].notna()]
    rows, names, repeats = (
        rows_by_cell(measured),
        measured["measurement_id"].tolist(),
        measured["repeat"].tolist(),
    )

    def logs_in(cell: CellResult) -> Iterator[tuple[int, Logs]]:
        for row in rows.get((cell.arm, *cell.key), ()):
            if (logs := _logs(tensors, names[row])) is not None:
                yield repeats[row], logs

    found = {}
    for surface in maps:
        if not (starts := _by_repeat(logs_in(surface.baseline))):
            continue
        usual: Logs = np.mean(list(starts.values()), axis=0)
        for cell in surface.arm(SWEEP):
            own = _by_repeat(logs_in(cell)) if cell != surface.baseline else {}
            if own and (split := _split([(starts.get(repeat, usual), logs) for repeat, logs in own.items()])):
                found[cell] = split
    return found


def _logs(tensors: Tensors, name: str) -> Logs | None:
    try:
        held = tensors(name)
    except InputError:  # a published run may come without its tensors
        return None
    rule = held["prompt/rule"].astype(float)
    left = np.maximum(1 - held.get("prompt/filler", 0), rule)
    return np.log(np.where(rule > 0, [rule, left], np.nan))


def _by_repeat(found: Iterator[tuple[int, Logs]]) -> dict[int, Logs]:
    sums: dict[int, tuple[Logs | float, int]] = {}
    for repeat, logs in found:
        total, count = sums.get(repeat, (0.0, 0))
        sums[repeat] = total + logs, count + 1
    return {repeat: np.asarray(total) / count for repeat, (total, count) in sums.items()}


def _split(pairs: list[tuple[Logs, Logs]]) -> Split | None:
    start, now = (np.mean(side, axis=0) for side in zip(*pairs, strict=True))
    if not (seen := np.isfinite(start[0] - now[0])).any():
        return None
    fall, crowding = np.average((start - now)[:, seen], axis=1, weights=np.exp(start[0, seen]))
    return Split(*np.exp([fall, crowding, fall - crowding]).tolist())
