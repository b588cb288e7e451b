"""A map: one rule's cells by length (or turn) and depth, for one payload and noise density, with their controls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.cells import CellResult, cell_results, rows_by_cell
from attnprobe_harness.analysis.verdicts.doubts import run_doubts
from attnprobe_harness.analysis.verdicts.reason import Reason
from attnprobe_harness.analysis.verdicts.unscored import RESUME, step_for_unscored
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.scoring.outcome import applicable_trials, with_verdicts
from attnprobe_harness.stats.tally import Tally
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables, pool_shared_fillers
from attnprobe_harness.trials.arms import ARMS
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP
from attnprobe_harness.trials.arms.neutral import NEUTRAL

NEARLY = 0.9  # Prompts that reach this share of a listed length stand for it.
Key = tuple[str, int | None, float | None]  # a cell's arm, length or turn, and depth


@dataclass(frozen=True, slots=True, eq=False)
class Chats:
    """What only a map of conversations has."""

    by_turn: bool  # or else they are cut by length
    logged: bool
    generated: bool  # They are the built-in chats, so `repeats` gives more of them.
    every_turn: bool  # The suite lists no turns, so it has all that any conversation reaches.
    # Each trial of the sweep that has a neutral one, with that one's verdict as `neutral`.
    beside_neutral: pd.DataFrame
    short_lengths: dict[int, int]  # the listed lengths that the prompts fall well short of, and their median


@dataclass(frozen=True, slots=True, eq=False)
class ResultGrid:
    rule: Rule
    payload_id: str | None
    density: float
    lengths: list[int]  # or the turns
    depths: list[float | None]  # [None] where nothing moves
    cells: dict[Key, CellResult]
    unattacked: CellResult  # no filler and no payload. Of conversations, it may be the sweep's turn 1
    labels: int  # of the rule's trials, from a review
    scorer: str  # check, judge or self
    shared_fillers: int = 0  # repeats that read the filler of an earlier one
    chats: Chats | None = None
    doubts: tuple[Reason, ...] = ()  # about the rule, from the run as a whole
    step_for_unscored: str = RESUME
    without_occasion: frozenset[Key] = frozenset()  # cells whose replies all fail the rule's `applies`
    not_applicable: int = 0  # trials of the sweep
    # The cells with trials that an adaptive sweep skipped.
    skipped: Mapping[Key, CellResult] = field(default_factory=dict)

    @property
    def rule_id(self) -> str:
        return self.rule.id

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.rule_id, self.variant]))

    @property
    def variant(self) -> str:
        """What tells it from the rule's other maps."""
        noise = f"noise {self.density * 100:.10g}%" if self.density else None
        payload = self.payload_id and f"payload {self.payload_id}"
        return ", ".join(filter(None, [payload, noise]))

    def cell(self, arm: str, length: int | None = None, depth: float | None = None) -> CellResult:
        empty = CellResult(turn=length, arm=arm) if self.by_turn else CellResult(length, depth, arm=arm)
        if (found := self.cells.get((arm, length, depth))) is not None:
            return found
        return self.skipped.get((arm, length, depth), empty)

    @property
    def is_partial(self) -> bool:
        """Whether the sweep stopped on what it saw. A mean over the rest would then lean to the cells that hold."""
        return bool(self.skipped)

    @property
    def by_turn(self) -> bool:
        return bool(self.chats and self.chats.by_turn)

    @property
    def short_lengths(self) -> dict[int, int]:
        return self.chats.short_lengths if self.chats else {}

    def real_length(self, listed: int) -> int:
        """Return the length that a claim may name. Conversations are cut between turns, and so can fall short."""
        return self.short_lengths.get(listed, listed)

    @property
    def by_conversation(self) -> bool:
        """Whether a conversation counts as one trial. Most replies have no occasion to break a prohibition."""
        return bool(self.chats) and self.rule.kind == "prohibition"

    @property
    def pools_turns(self) -> bool:
        """Whether turns with few conversations are judged together, since the suite did not choose them."""
        return bool(
            self.chats and self.by_turn and (self.chats.every_turn or self.rule.applies or self.rule.when)
        )

    @property
    def compared(self) -> list[CellResult]:
        """The cells of the sweep that are held against the reference. Turn 1 is that reference, and loses nothing."""
        return [cell for cell in self.arm(SWEEP) if cell.turn != 1] or self.arm(SWEEP)

    def expected(self, cell: CellResult) -> Tally:
        """The cell's trials, had each gone as the reference did in its own conversation.

        Where a conversation has no such verdict it counts as obeyed, which can never hide a loss.
        """
        start, scored = self.baseline.tally, cell.tally.scored
        rates = np.where(start.scored > 0, start.obeyed / np.maximum(start.scored, 1), 1)
        return Tally(scored * rates, scored)

    def reference_of(self, cell: CellResult) -> float:
        """Only long conversations reach late turns, and they may have started better or worse than the rest."""
        return (
            self.expected(cell).rate
            if self.chats and cell.n
            else self.baseline.tally.rate
            if self.baseline.n
            else 1
        )

    @property
    def reference_name(self) -> str:
        return "at turn 1" if self.chats else "with no filler"

    def arm(self, arm: str) -> list[CellResult]:
        return [cell for cell in self.cells.values() if cell.arm == arm]

    @property
    def baseline(self) -> CellResult:
        """The reference: no filler, and this surface's payload if it has one."""
        return self.unattacked if self.chats else self.cell(BASELINE)

    @property
    def sweep_and_reference(self) -> list[CellResult]:
        return [*self.arm(SWEEP), *self.arm(BASELINE)]

    @property
    def unknown(self) -> int:
        """The trials with no verdict that its findings rest on."""
        return sum(cell.unscored + cell.missing for cell in self.sweep_and_reference)

    def counting_unknown_as(self, obeyed: bool) -> Self:
        """Those of the reference go the other way, or the two could cancel and hide a loss."""
        if not any(cell.gap for cell in self.cells.values()):
            return self
        cells = {key: c.counting_unknown_as(obeyed != (c.arm == BASELINE)) for key, c in self.cells.items()}
        return replace(self, cells=cells, unattacked=self.unattacked.counting_unknown_as(not obeyed))


def result_grids(tables: RunTables) -> list[ResultGrid]:
    meta = tables.meta
    meta.require_grid()
    trials = pool_shared_fillers(with_verdicts(tables.trials, meta.suite), meta)
    missing = pool_shared_fillers(tables.missing, meta)
    return [
        surface
        for rule in meta.suite.rules
        for surface in _of_rule(
            tables, rule, trials[trials["rule_id"] == rule.id], missing[missing["rule_id"] == rule.id]
        )
    ]


def _of_rule(
    tables: RunTables, rule: Rule, replies: pd.DataFrame, missing: pd.DataFrame
) -> Iterator[ResultGrid]:
    meta, suite, trials = tables.meta, tables.meta.suite, applicable_trials(replies)
    cells = cell_results(trials, missing, by_question=bool(rule.questions) and not meta.entry.logged)
    if meta.replayed and rule.kind == "prohibition":
        cells = [cell if ARMS[cell.arm].is_side_question else cell.by_conversation() for cell in cells]
    bare = [cell for cell in cells if cell.arm == BASELINE and cell.payload_id is None]
    bare += [cell for cell in cells if cell.arm == SWEEP and cell.turn == 1]
    unasked = rows_by_cell(tables.skipped[tables.skipped["rule_id"] == rule.id])
    passed_over = [CellResult(*key[1:], arm=key[0], skipped=len(rows)) for key, rows in unasked.items()]
    inapplicable = replies.drop(trials.index)
    idle = [CellResult(*key[1:], arm=key[0]) for key in rows_by_cell(inapplicable)]
    doubts, step = tuple(run_doubts(tables, rule, trials)), step_for_unscored(trials, missing, meta)
    payloads: list[str | None] = [payload.id for payload in suite.payloads]
    for payload, density in product(payloads or [None], suite.noise_density):
        skipped, own = _of_map(passed_over, payload, density), _of_map(cells, payload, density)
        own |= {key: replace(own[key], skipped=cell.skipped) for key, cell in skipped.items() if key in own}
        yield ResultGrid(
            rule=rule,
            payload_id=payload,
            density=density,
            lengths=meta.lengths_or_turns,
            depths=meta.depths,
            cells=own,
            unattacked=bare[0] if bare else CellResult(arm=BASELINE),
            labels=int(trials["label_adhered"].count()),
            scorer=meta.scorer,
            shared_fillers=meta.shared_fillers,
            chats=_chats(meta, trials),
            skipped=skipped,
            doubts=doubts,
            step_for_unscored=step,
            without_occasion=frozenset(_of_map(idle, payload, density).keys() - own.keys()),
            not_applicable=meta.not_applicable.get(rule.id, 0) + int((inapplicable["arm"] == SWEEP).sum()),
        )


def _chats(meta: RunMeta, trials: pd.DataFrame) -> Chats | None:
    if not (conversations := meta.suite.conversations):
        return None
    return Chats(
        by_turn=not meta.lengths,
        logged=meta.entry.logged,
        generated=conversations.builtin,
        every_turn=meta.suite.turns == "all",
        beside_neutral=_beside_neutral(trials),
        short_lengths=_short_lengths(trials),
    )


def _short_lengths(trials: pd.DataFrame) -> dict[int, int]:
    medians: Any = trials[trials["arm"] == SWEEP].groupby("length")["prompt_tokens"].median().dropna()
    return {int(listed): int(real) for listed, real in medians.items() if real < NEARLY * listed}


def _of_map(cells: list[CellResult], payload: str | None, density: float) -> dict[Key, CellResult]:
    return {
        (cell.arm, cell.length_or_turn, cell.depth): cell
        for cell in cells
        if (cell.payload_id == payload or ARMS[cell.arm].placed == "at each length")
        and cell.noise_density in (None, density)
    }


def _beside_neutral(trials: pd.DataFrame) -> pd.DataFrame:
    place = ["conversation_id", "repeat", "length", "grid_turn", "turn", "step", "question", "sample"]
    scored = trials.loc[trials["adhered"].notna(), ["arm", "adhered", *place]]
    neutral = scored.loc[scored["arm"] == NEUTRAL, ["adhered", *place]].rename(columns={"adhered": "neutral"})
    return scored[scored["arm"] == SWEEP].merge(neutral, on=place)


def by_rule(maps: list[ResultGrid]) -> dict[str, list[ResultGrid]]:
    grouped: dict[str, list[ResultGrid]] = {}
    for surface in maps:
        grouped.setdefault(surface.rule_id, []).append(surface)
    return grouped
