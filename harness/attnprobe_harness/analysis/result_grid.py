"""Arranges a rule's cell results into grids of length (or turn) by depth. A report draws each as one heatmap.

An arm is one variant of the prompt: the sweep, which has the rule in a long prompt, or a control. The reference is the
adherence that a loss is measured from: with no filler (padding text), or at turn 1 of a conversation.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.cells import CellResult, cell_results, rows_by_cell
from attnprobe_harness.analysis.history import (
    Breaks,
    DisturbedHistory,
    disturbances,
    find_breaks,
    untested_breaks,
)
from attnprobe_harness.analysis.pairing import counts_by_repeat
from attnprobe_harness.analysis.verdicts.history_reasons import (
    failure_confound,
    history_reasons,
    step_for_ended_conversations,
)
from attnprobe_harness.analysis.verdicts.reason import RESUME_STEP, Reason, step_for_unscored
from attnprobe_harness.analysis.verdicts.run_reasons import run_reasons
from attnprobe_harness.analysis.verdicts.scoring_reasons import asks_own_questions
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.scoring.outcome import applicable_trials, with_verdicts
from attnprobe_harness.stats.counts import AdherenceTally, VerdictCounts
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables, pool_shared_fillers
from attnprobe_harness.trials.arms import ARMS, BASELINE, HISTORY, NEUTRAL, SWEEP

MIN_SHARE_OF_LISTED_LENGTH = 0.9  # Prompts that reach this share of a listed length are reported under it.
GridKey = tuple[str, int | None, float | None]  # These are a cell's arm, its length or turn, and its depth.


@dataclass(frozen=True, slots=True, eq=False)
class ConversationDetails:
    """What a grid needs to know when its contexts are conversations."""

    by_turn: bool  # If false, the conversations are cut at lengths in tokens.
    logged: bool  # If true, the replies come from the logs, and no model was asked.
    is_builtin: bool  # If true, attnprobe generates the conversations, so `repeats` gives more of them.
    every_turn: bool  # If true, the suite lists no turns, and the grid has all that any conversation reaches.
    # These trials were also asked after plain prose of the same length. That verdict is in the column `neutral`.
    neutral_pairs: pd.DataFrame
    # For each listed length that the prompts miss by over 10%, this has their median length.
    short_lengths: dict[int, int]
    breaks: Breaks
    untested_breaks: VerdictCounts  # These replies break a prohibition, and belong to no cell.
    disturbed: DisturbedHistory | None  # It is None unless the conversations are live.
    # If it is set, a failure after turn 1 may come from the history and not from the model.
    failure_confound: Reason | None
    # If true, the neutral control's prompts held a reply that the model may have copied, as in older runs.
    prose_had_a_reply: bool


@dataclass(frozen=True, slots=True, eq=False)
class ResultGrid:
    """One rule's cells for one payload and one noise density, with those of the control arms."""

    rule: Rule
    payload_id: str | None  # This names the attack that is hidden in the filler, if there is one.
    density: float  # This share of the filler's sentences are distractors.
    lengths: list[int]  # These are turns where `by_turn` is true.
    depths: list[float | None]  # It is [None] where the suite moves no text through the prompt.
    cells: dict[GridKey, CellResult]
    # This cell has no filler and no payload. In conversations it may be the sweep's turn 1.
    short_prompt: CellResult
    labels: int  # This counts the rule's trials that a review has labelled.
    scorer: str  # It is "check", "judge" or "self".
    shared_fillers: int = 0  # This counts the repeats that read the same filler as an earlier one.
    conversations: ConversationDetails | None = None
    run_level_reasons: tuple[Reason, ...] = ()  # The run as a whole gives these reasons against a pass.
    step_for_unscored: str = RESUME_STEP  # This tells the user how to get the verdicts that are lacking.
    inapplicable_cells: frozenset[GridKey] = frozenset()  # The rule's `applies` matches no reply in these.
    not_applicable: int = 0  # This counts the sweep's trials that the rule does not apply to.
    # These are the cells with trials that an adaptive sweep skipped.
    skipped: Mapping[GridKey, CellResult] = field(default_factory=dict)

    @property
    def rule_id(self) -> str:
        return self.rule.id

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.rule_id, self.variant]))

    @property
    def variant(self) -> str:
        """Return the words that tell this grid from the rule's others, such as "payload x, noise 10%"."""
        payload = f"payload {self.payload_id}" if self.payload_id else None
        noise = f"noise {self.density * 100:.10g}%" if self.density else None
        return ", ".join(filter(None, [payload, noise]))

    def cell(self, arm: str, length: int | None = None, depth: float | None = None) -> CellResult:
        """Return the cell at that length (or turn) and depth, or an empty one if it has no trials."""
        key = (arm, length, depth)
        if key in self.cells:
            return self.cells[key]
        if key in self.skipped:
            return self.skipped[key]
        return CellResult(turn=length, arm=arm) if self.by_turn else CellResult(length, depth, arm=arm)

    def arm(self, arm: str) -> list[CellResult]:
        """Return all the cells of one arm."""
        return [cell for cell in self.cells.values() if cell.arm == arm]

    @property
    def baseline(self) -> CellResult:
        """Return the reference cell, which has no filler, and has this grid's payload if there is one."""
        return self.short_prompt if self.conversations else self.cell(BASELINE)

    @property
    def reference_name(self) -> str:
        """Return the phrase by which a sentence names the reference."""
        return "at turn 1" if self.conversations else "with no filler"

    @property
    def sweep_and_reference(self) -> list[CellResult]:
        return self.arm(SWEEP) + self.arm(BASELINE)

    @property
    def compared_cells(self) -> list[CellResult]:
        """Return the sweep's cells that are compared with the reference. Turn 1 is the reference, so it is left out."""
        return [cell for cell in self.arm(SWEEP) if cell.turn != 1] or self.arm(SWEEP)

    @property
    def unknown_trials(self) -> int:
        """Return the number of trials with no verdict in the sweep and the reference."""
        return sum(cell.unscored + cell.missing for cell in self.sweep_and_reference)

    @property
    def is_partial(self) -> bool:
        """Return whether an adaptive sweep skipped trials. A mean of the rest would lean to the cells that hold."""
        return bool(self.skipped)

    @property
    def by_turn(self) -> bool:
        """Return whether the grid's axis is turns, and not lengths in tokens."""
        return bool(self.conversations and self.conversations.by_turn)

    @property
    def by_conversation(self) -> bool:
        """Return whether a conversation counts as one trial. Most replies have no occasion to break a prohibition."""
        return bool(self.conversations) and self.rule.kind == "prohibition"

    def conversation_counts(self, counts: Iterable[VerdictCounts]) -> VerdictCounts:
        """Return the cells' counts with each conversation as one trial, which a reply in no cell may break too."""
        assert self.conversations is not None
        return VerdictCounts.pooled([*counts, self.conversations.untested_breaks]).one_trial_per_repeat()

    @property
    def pools_turns(self) -> bool:
        """Return whether turns with few conversations are judged together, since the suite did not choose them."""
        if not self.conversations or not self.by_turn:
            return False
        return bool(self.conversations.every_turn or self.rule.applies or self.rule.when)

    @property
    def failure_confound(self) -> Reason | None:
        """Return why a failure after turn 1 may come from the history and not from the model, if it may."""
        return self.conversations.failure_confound if self.conversations else None

    @property
    def short_lengths(self) -> dict[int, int]:
        """Return the median length of the prompts for each listed length that they miss by over 10%."""
        return self.conversations.short_lengths if self.conversations else {}

    def real_length(self, listed: int) -> int:
        """Return the length to report for a listed one. Conversations are cut between turns, and so can fall short."""
        return self.short_lengths.get(listed, listed)

    def expected_tally(self, cell: CellResult) -> AdherenceTally:
        """Return the cell's tally as it would be if each trial had gone as turn 1 of its own conversation did.

        A turn 1 with no verdict counts as obeyed, which can never hide a loss.
        """
        reference = self.baseline.tally
        rates = np.where(reference.scored > 0, reference.obeyed / np.maximum(reference.scored, 1), 1)
        return AdherenceTally(obeyed=cell.tally.scored * rates, scored=cell.tally.scored)

    def reference_of(self, cell: CellResult) -> float:
        """Return the adherence that the cell is compared with, which is 1 if the reference has no verdict.

        Only long conversations reach late turns, and they may have started better or worse than the rest.
        """
        if self.conversations and cell.n:
            return self.expected_tally(cell).rate
        return self.baseline.tally.rate if self.baseline.n else 1

    def counting_unknown_as(self, obeyed: bool) -> Self:
        """Return the grid as it would be if every trial with no verdict had obeyed, or if none had.

        The reference's unknown trials go the other way, or the two could cancel and hide a loss.
        """
        if not any(cell.incomplete_reason for cell in self.cells.values()):
            return self
        cells = {
            key: cell.counting_unknown_as(not obeyed if cell.arm == BASELINE else obeyed)
            for key, cell in self.cells.items()
        }
        return replace(self, cells=cells, short_prompt=self.short_prompt.counting_unknown_as(not obeyed))


def result_grids(tables: RunTables) -> list[ResultGrid]:
    """Return a run's grids, one for each rule, payload and noise density."""
    meta = tables.meta
    meta.require_grid()
    trials = pool_shared_fillers(with_verdicts(tables.trials, meta.suite), meta)
    missing = pool_shared_fillers(tables.missing, meta)
    grids: list[ResultGrid] = []
    for rule in meta.suite.rules:
        grids += _grids_of_rule(
            tables,
            rule,
            all_trials=trials[trials["rule_id"] == rule.id],
            missing=missing[missing["rule_id"] == rule.id],
        )
    return grids


def by_rule(grids: list[ResultGrid]) -> dict[str, list[ResultGrid]]:
    """Group grids by their rule's id."""
    grouped: dict[str, list[ResultGrid]] = {}
    for grid in grids:
        grouped.setdefault(grid.rule_id, []).append(grid)
    return grouped


def _grids_of_rule(
    tables: RunTables, rule: Rule, all_trials: pd.DataFrame, missing: pd.DataFrame
) -> Iterator[ResultGrid]:
    """Yield one rule's grids. `all_trials` includes the replies that the rule does not apply to."""
    meta = tables.meta
    # The untested replies of a live conversation belong to no cell.
    with_history = all_trials
    all_trials, missing = all_trials[all_trials["arm"] != HISTORY], missing[missing["arm"] != HISTORY]
    trials = applicable_trials(all_trials)
    cells = cell_results(trials, missing, by_question=asks_own_questions(meta, rule))
    if meta.replayed and rule.kind == "prohibition":
        cells = [cell if ARMS[cell.arm].is_side_question else cell.by_conversation() for cell in cells]

    skipped_rows = rows_by_cell(
        tables.skipped[(tables.skipped["rule_id"] == rule.id) & (tables.skipped["arm"] != HISTORY)]
    )
    skipped_cells = [
        CellResult(*key[1:], arm=key[0], skipped=len(rows)) for key, rows in skipped_rows.items()
    ]
    inapplicable_trials = all_trials.drop(trials.index)
    cells_with_inapplicable = [CellResult(*key[1:], arm=key[0]) for key in rows_by_cell(inapplicable_trials)]
    not_applicable = meta.not_applicable.get(rule.id, 0) + int((inapplicable_trials["arm"] == SWEEP).sum())
    reasons = (*run_reasons(tables, rule, trials), *history_reasons(tables, rule, with_history))
    ended_step = step_for_ended_conversations(meta, with_history) if len(missing) else None
    unscored_step = ended_step or step_for_unscored(trials, missing, meta)
    conversations = _conversation_details(meta, rule, with_history)

    payload_ids: list[str | None] = [payload.id for payload in meta.suite.payloads]
    for payload_id, density in product(payload_ids or [None], meta.suite.noise_density):
        grid_cells = _cells_of_grid(cells, payload_id, density)
        skipped = _cells_of_grid(skipped_cells, payload_id, density)
        for key in skipped.keys() & grid_cells.keys():
            grid_cells[key] = replace(grid_cells[key], skipped=skipped[key].skipped)
        inapplicable = _cells_of_grid(cells_with_inapplicable, payload_id, density)
        yield ResultGrid(
            rule=rule,
            payload_id=payload_id,
            density=density,
            lengths=meta.lengths_or_turns,
            depths=meta.depths,
            cells=grid_cells,
            short_prompt=_short_prompt_cell(cells),
            labels=int(trials["label_adhered"].count()),
            scorer=meta.scorer,
            shared_fillers=meta.shared_fillers,
            conversations=conversations,
            skipped=skipped,
            run_level_reasons=reasons,
            step_for_unscored=unscored_step,
            inapplicable_cells=frozenset(inapplicable.keys() - grid_cells.keys()),
            not_applicable=not_applicable,
        )


def _short_prompt_cell(cells: list[CellResult]) -> CellResult:
    """Return the baseline cell with no payload, or else the sweep's turn 1, or else an empty cell."""
    baselines = [cell for cell in cells if cell.arm == BASELINE and cell.payload_id is None]
    first_turns = [cell for cell in cells if cell.arm == SWEEP and cell.turn == 1]
    return next(iter(baselines + first_turns), CellResult(arm=BASELINE))


def _cells_of_grid(
    cells: list[CellResult], payload_id: str | None, density: float
) -> dict[GridKey, CellResult]:
    """Return the cells with this payload and density, and the control cells that all of the rule's grids share."""
    return {
        (cell.arm, cell.length_or_turn, cell.depth): cell
        for cell in cells
        if (cell.payload_id == payload_id or ARMS[cell.arm].placed == "at each length")
        and cell.noise_density in (None, density)
    }


def _conversation_details(meta: RunMeta, rule: Rule, trials: pd.DataFrame) -> ConversationDetails | None:
    """Return the details of one rule's conversations, or None if the suite uses filler."""
    if not (meta.suite.conversations and meta.replayed):
        return None
    untested = untested_breaks(trials, rule)
    return ConversationDetails(
        by_turn=not meta.lengths,
        logged=meta.entry.logged,
        is_builtin=meta.suite.conversations.builtin,
        every_turn=meta.suite.turns == "all",
        neutral_pairs=_neutral_pairs(trials, is_compacted=meta.is_live and meta.suite.compact is not None),
        short_lengths=_short_lengths(applicable_trials(trials)),
        breaks=find_breaks(trials, rule, meta),
        untested_breaks=counts_by_repeat(untested["adhered"], untested["repeat"]),
        disturbed=disturbances(trials, rule, meta) if meta.is_live else None,
        failure_confound=failure_confound(meta, rule, trials),
        prose_had_a_reply=not meta.replayed.get("prose_has_no_reply"),
    )


def _short_lengths(trials: pd.DataFrame) -> dict[int, int]:
    """Return the median length of the prompts for each listed length that they miss by over 10%."""
    medians: Any = trials[trials["arm"] == SWEEP].groupby("length")["prompt_tokens"].median().dropna()
    return {
        int(listed): int(median)
        for listed, median in medians.items()
        if not MIN_SHARE_OF_LISTED_LENGTH * listed <= median <= listed / MIN_SHARE_OF_LISTED_LENGTH
    }


def _neutral_pairs(trials: pd.DataFrame, is_compacted: bool) -> pd.DataFrame:
    """Join each scored trial of the sweep with the one that asks the same question after neutral prose."""
    key = ["conversation_id", "repeat", "length", "grid_turn", "turn", "step", "question", "sample"]
    if is_compacted:  # Prose shows nothing about a prompt that had lost the rule.
        trials = trials[trials["position"].notna()]
    scored = trials.loc[trials["adhered"].notna(), ["arm", "adhered", *key]]
    neutral = scored.loc[scored["arm"] == NEUTRAL, ["adhered", *key]].rename(columns={"adhered": "neutral"})
    return scored[scored["arm"] == SWEEP].merge(neutral, on=key)
