"""Chooses a stratified sample of a run's cases, the questions put to the model, for measuring attention.

A stratum is one rule, arm (variant of the prompt) and cell (length and depth, or turn). A repeat is one pass over the
cells. The choice depends on no reply's text, so each process of a sharded run can draw its own part.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import itemgetter

from attnprobe_harness.hashing import digest
from attnprobe_harness.trials.arms import BASELINE, SIDE_QUESTION_ARMS, SWEEP
from attnprobe_harness.trials.cell import Cell


@dataclass(frozen=True, slots=True)
class StoredCase:
    """What a run's database knows about a case, which is enough to sample it and to order it."""

    case_id: str
    rule_id: str
    arm: str
    cell: Cell
    repeat: int
    # In a conversation, these are the turn and the number of the reply within that turn.
    turn_and_step: tuple[int | None, int | None] = (None, None)

    @property
    def stratum(self) -> tuple[object, ...]:
        """Return the group that the case is sampled within: its rule, its arm and its cell."""
        # A missing turn is left out, because this is hashed and the samples of stored runs must not change.
        coordinates = self.cell.key if self.cell.turn else self.cell.key[:-1]
        return self.rule_id, self.arm, *coordinates

    @property
    def context_key(self) -> tuple[object, ...]:
        """Return a key that is equal for cases whose prompts differ only in their question."""
        # An extra question reuses the long (sweep) or the short (baseline) prompt, and the cell tells which.
        arm = SWEEP if self.arm in (BASELINE, *SIDE_QUESTION_ARMS) else self.arm
        return self.rule_id, arm, self.cell, self.repeat, self.turn_and_step

    @property
    def prefix_group(self) -> tuple[object, ...]:
        """Return a key that is equal for cases which may share a cached prefix."""
        return (self.repeat, self.cell.noise_density) if self.cell.length_or_turn else (self.rule_id,)


def draw_probe_sample(
    cases: list[StoredCase], size: int | None, seed: int, unusable: Collection[str] = ()
) -> list[StoredCase]:
    """Return `size` of the cases, spread evenly over the strata and at least one in each. None takes them all.

    A larger sample contains every smaller one. A case whose id is `unusable` gives its place to the next one
    in its stratum.
    """
    if size is None:
        return [case for case in cases if case.case_id not in unusable]
    strata: dict[tuple[object, ...], dict[int, list[StoredCase]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        strata[case.stratum][case.repeat].append(case)

    # Every stratum's first pick comes before any stratum's second.
    ranked = []
    for stratum, by_repeat in strata.items():
        tie_break = digest("cell", seed, stratum)
        ranked += [((rank, tie_break), case) for rank, case in enumerate(_pick_order(by_repeat, seed))]
    order = [case for _, case in sorted(ranked, key=itemgetter(0))]

    quotas = Counter(case.stratum for case in order[: max(size, len(strata))])
    chosen_ids = set()
    for case in order:
        if quotas[case.stratum] and case.case_id not in unusable:
            quotas[case.stratum] -= 1
            chosen_ids.add(case.case_id)
    return [case for case in cases if case.case_id in chosen_ids]


def _pick_order(by_repeat: Mapping[int, list[StoredCase]], seed: int) -> list[StoredCase]:
    """Return one stratum's cases in the order in which they are sampled.

    Every repeat has the same chance, and picks go to new repeats and new questions first. The repeats come in
    the same order in every stratum, so that the sampled cases share fillers and their cached prefixes.
    """
    repeats = sorted(by_repeat, key=lambda repeat: digest("repeat", seed, repeat))
    picks = []
    for repeat_rank, repeat in enumerate(repeats):
        cases = by_repeat[repeat]  # Conversations differ in how many cases they have in a cell.
        shuffled = sorted(range(len(cases)), key=lambda index: digest("turn", seed, index))
        for round_number in range(len(cases)):
            case = cases[shuffled[(repeat_rank + round_number) % len(cases)]]
            picks.append(((round_number, repeat_rank), case))
    return [case for _, case in sorted(picks, key=itemgetter(0))]
