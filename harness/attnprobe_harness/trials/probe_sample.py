"""Chooses the trials to probe. It reads no reply's text, so a shard can draw its part without the others."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from attnprobe_harness.hashing import digest
from attnprobe_harness.trials.arms import SIDE_QUESTION_ARMS
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP
from attnprobe_harness.trials.cell import Cell


@dataclass(frozen=True, slots=True)
class StoredCase:
    """A case, as a run stores it."""

    case_id: str
    rule_id: str
    arm: str
    cell: Cell
    repeat: int
    point: tuple[int | None, int | None] = (
        None,
        None,
    )  # in a conversation: the turn, and the reply within it

    @property
    def stratum(self) -> tuple[object, ...]:
        key = self.cell.key  # without the turn where there is none, so that a stored draw stays as it is
        return self.rule_id, self.arm, *(key if self.cell.turn else key[:-1])

    @property
    def context(self) -> tuple[object, ...]:
        arm = (
            SWEEP if self.arm in (BASELINE, *SIDE_QUESTION_ARMS) else self.arm
        )  # those are asked on their prompts
        return self.rule_id, arm, self.cell, self.repeat, self.point

    @property
    def prefix_group(self) -> tuple[object, ...]:
        return (self.repeat, self.cell.noise_density) if self.cell.length_or_turn else (self.rule_id,)


def draw(
    slots: list[StoredCase], size: int | None, seed: int, unusable: Collection[str] = ()
) -> list[StoredCase]:
    """`size` trials, spread evenly over the cells, and at least one in each. A larger sample holds a smaller.

    Within a cell every repeat has the same chance. Picks go to new repeats and new questions first, and in the
    same order in every cell, so that cells share fillers and their cached prefixes. An `unusable` case gives
    its place to the next in its cell.
    """
    if size is None:
        return [slot for slot in slots if slot.case_id not in unusable]
    cells: dict[tuple[object, ...], dict[int, list[StoredCase]]] = defaultdict(lambda: defaultdict(list))
    for slot in slots:
        cells[slot.stratum][slot.repeat].append(slot)
    ranked = []
    for cell, by_repeat in cells.items():
        repeats = sorted(by_repeat, key=lambda repeat: digest("repeat", seed, repeat))
        picks, tie = [], digest("cell", seed, cell)
        for at, repeat in enumerate(repeats):  # conversations differ in how many trials they have in a cell
            own = by_repeat[repeat]
            turns = sorted(range(len(own)), key=lambda turn: digest("turn", seed, turn))
            picks += [((lap, at), own[turns[(at + lap) % len(own)]]) for lap in range(len(own))]
        ranked += [
            (rank, tie, slot) for rank, (_, slot) in enumerate(sorted(picks, key=lambda pick: pick[0]))
        ]
    order = [slot for *_, slot in sorted(ranked, key=lambda pick: pick[:2])]
    places, chosen = Counter(slot.stratum for slot in order[: max(size, len(cells))]), set()
    for slot in order:
        if places[slot.stratum] and slot.case_id not in unusable:
            places[slot.stratum] -= 1
            chosen.add(slot.case_id)
    return [slot for slot in slots if slot.case_id in chosen]
