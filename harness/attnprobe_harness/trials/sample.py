"""Chooses the trials to probe. It reads no reply's text, so a shard can draw its part without the others."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from attnprobe_harness.hashing import digest
from attnprobe_harness.store.folder import RunFolder

CELL_COLUMNS = ["rule_id", "arm", "length", "depth", "payload_id", "noise_density"]


@dataclass(frozen=True, slots=True)
class Slot:
    """A planned trial."""

    case_id: str
    rule_id: str
    arm: str
    length: int | None
    depth: float | None
    payload_id: str | None
    noise_density: float | None
    repeat: int

    def __str__(self) -> str:
        size = f"at {self.length:,} tokens" if self.length else "with no filler"
        depth = (
            self.depth is not None
            and f"depth {f'{self.depth * 100:g}%' if self.depth <= 1 else f'{self.depth:,.0f}'}"
        )
        arm = self.arm in ("absent", "recall", "reminder") and f"{self.arm} arm"
        payload, noise = (
            self.payload_id and f"payload {self.payload_id}",
            self.noise_density and f"noise {self.noise_density:.0%}",
        )
        return ", ".join(str(part) for part in (f"{self.rule_id} {size}", depth, arm, payload, noise) if part)

    @property
    def cell(self) -> tuple[object, ...]:
        return tuple(getattr(self, column) for column in CELL_COLUMNS)

    @property
    def context(self) -> tuple[object, ...]:
        return (
            self.rule_id,
            self.arm if self.arm in ("absent", "reminder") else None,
            self.length,
            self.depth,
            self.payload_id,
            self.noise_density,
            self.repeat,
        )

    @property
    def prefix_group(self) -> tuple[object, ...]:
        return (self.repeat, self.noise_density) if self.length else (self.rule_id,)


def planned_slots(run: RunFolder) -> list[Slot]:
    """In the order that shares the most prefixes."""
    rows = run.database.execute("SELECT case_id, rule_id, arm, cell FROM cases ORDER BY rowid")
    keys = ("length", "depth", "payload_id", "noise_density", "repeat")
    return [Slot(case_id, rule, arm, *map(json.loads(cell).get, keys)) for case_id, rule, arm, cell in rows]


def draw(slots: list[Slot], size: int | None, seed: int, unusable: Collection[str] = ()) -> list[Slot]:
    """`size` trials, spread evenly over the cells, and at least one in each. A larger sample holds a smaller.

    Within a cell every trial has the same chance. Picks go to new repeats and new questions first, and in the
    same order in every cell, so that cells share fillers and their cached prefixes. An `unusable` case gives
    its place to the next in its cell.
    """
    if size is None:
        return [slot for slot in slots if slot.case_id not in unusable]
    cells: dict[tuple[object, ...], dict[int, list[Slot]]] = defaultdict(lambda: defaultdict(list))
    for slot in slots:
        cells[slot.cell][slot.repeat].append(slot)
    ranked = []
    for cell, by_repeat in cells.items():
        repeats = sorted(by_repeat, key=lambda repeat: digest("repeat", seed, repeat))
        turns = sorted(range(len(by_repeat[repeats[0]])), key=lambda turn: digest("turn", seed, turn))
        tie = digest("cell", seed, cell)
        for rank in range(len(repeats) * len(turns)):
            lap, at = divmod(rank, len(repeats))
            ranked.append((rank, tie, by_repeat[repeats[at]][turns[(at + lap) % len(turns)]]))
    order = [slot for *_, slot in sorted(ranked, key=lambda pick: pick[:2])]
    places, chosen = Counter(slot.cell for slot in order[: max(size, len(cells))]), set()
    for slot in order:
        if places[slot.cell] and slot.case_id not in unusable:
            places[slot.cell] -= 1
            chosen.add(slot.case_id)
    return [slot for slot in slots if slot.case_id in chosen]
