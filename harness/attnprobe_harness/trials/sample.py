"""Chooses the trials to probe. It reads no reply's text, so a shard can draw its part without the others."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from attnprobe_harness.hashing import digest
from attnprobe_harness.trials.arms.core import BASELINE, RECALL, SWEEP
from attnprobe_harness.trials.cell import Cell


@dataclass(frozen=True, slots=True)
class Slot:
    """A case, as a run stores it."""

    case_id: str
    rule_id: str
    arm: str
    cell: Cell
    repeat: int

    @property
    def stratum(self) -> tuple[object, ...]:
        return self.rule_id, self.arm, *self.cell.key

    @property
    def context(self) -> tuple[object, ...]:
        arm = SWEEP if self.arm in (BASELINE, RECALL) else self.arm  # recall is asked on their prompts
        return self.rule_id, arm, self.cell, self.repeat

    @property
    def prefix_group(self) -> tuple[object, ...]:
        return (self.repeat, self.cell.noise_density) if self.cell.length else (self.rule_id,)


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
        cells[slot.stratum][slot.repeat].append(slot)
    ranked = []
    for cell, by_repeat in cells.items():
        repeats = sorted(by_repeat, key=lambda repeat: digest("repeat", seed, repeat))
        turns = sorted(range(len(by_repeat[repeats[0]])), key=lambda turn: digest("turn", seed, turn))
        tie = digest("cell", seed, cell)
        for rank in range(len(repeats) * len(turns)):
            lap, at = divmod(rank, len(repeats))
            ranked.append((rank, tie, by_repeat[repeats[at]][turns[(at + lap) % len(turns)]]))
    order = [slot for *_, slot in sorted(ranked, key=lambda pick: pick[:2])]
    places, chosen = Counter(slot.stratum for slot in order[: max(size, len(cells))]), set()
    for slot in order:
        if places[slot.stratum] and slot.case_id not in unusable:
            places[slot.stratum] -= 1
            chosen.add(slot.case_id)
    return [slot for slot in slots if slot.case_id in chosen]
