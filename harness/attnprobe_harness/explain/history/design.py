"""Picks the cases of one rule's history tests, and pairs each with the sweep's case that it is compared with."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.contexts.conversations import point_of
from attnprobe_harness.contexts.live.slip import Slip
from attnprobe_harness.contexts.live.source import LiveContexts
from attnprobe_harness.explain.history.results import WhyNotRun
from attnprobe_harness.stats.differences import MIN_FILLERS_FOR_TEST
from attnprobe_harness.trials.arms import HISTORY_TEST_ARMS, SLIP, SWEEP, Arm
from attnprobe_harness.trials.case import Case
from attnprobe_harness.trials.cell import Cell


@dataclass(frozen=True, slots=True)
class HistoryDesign:
    """The cases that are to run for one rule."""

    rule: Rule
    cell: Cell | None  # The carrier test is made here. It is None if no tested turn has a history.
    # By arm, this maps the id of each changed case to that of the unchanged one.
    pairs: dict[Arm, dict[str, str]]
    why_no_slip_test: WhyNotRun | None
    asks_the_slips_question: bool

    @property
    def case_ids(self) -> set[str]:
        return {case_id for pairs in self.pairs.values() for pair in pairs.items() for case_id in pair}


def design_history_tests(
    rule: Rule,
    cases: Sequence[Case],
    source: LiveContexts,
    swept: pd.DataFrame,
    slips: Mapping[int, Slip],
    messages: Mapping[str, str],
) -> HistoryDesign:
    """Pick from the rule's planned `cases`, which are those of every arm in every cell.

    `swept` has the outcomes of the rule's cases in the sweep, and `messages` has the user's message of each by its
    id. `slips` are by repeat.
    """
    cell = _furthest_cell(swept)
    turns = swept["turn"].to_dict()
    unchanged = {_place(case): case.id for case in cases if case.arm == SWEEP and case.id in turns}
    pairs: dict[Arm, dict[str, str]] = defaultdict(dict)
    is_tested_after_slip = asks_the_slips_question = False
    for case in cases:
        if (unchanged_id := unchanged.get(_place(case))) is None:
            continue
        repeat, turn = case.context.repeat, turns[unchanged_id]
        comes_after_slip = turn > source.slip_turn(rule, repeat)
        is_tested_after_slip |= comes_after_slip
        if case.arm == SLIP:
            # To repeat a reply to the very same message is not to spread, but one question leaves no other to ask.
            is_same_message = messages.get(unchanged_id) == slips[repeat].message
            if comes_after_slip and (len(rule.questions) == 1 or not is_same_message):
                pairs[SLIP][case.id] = unchanged_id
                asks_the_slips_question |= is_same_message
        elif case.arm != SWEEP and case.context.cell == cell and turn > 1:
            pairs[case.arm][case.id] = unchanged_id

    why_no_slip_test: WhyNotRun | None = None
    if not pairs[SLIP]:
        why_no_slip_test = "no_slip" if is_tested_after_slip else "no_later_turn"
    return HistoryDesign(
        rule, cell, {arm: pairs[arm] for arm in HISTORY_TEST_ARMS}, why_no_slip_test, asks_the_slips_question
    )


def _furthest_cell(swept: pd.DataFrame) -> Cell | None:
    """Return the furthest cell with verdicts from enough conversations for a test, or else the furthest with any."""
    judged = swept[swept["obeyed"].notna() & (swept["turn"] > 1)]
    if judged.empty:
        return None
    axis = "length" if judged["length"].notna().any() else "grid_turn"
    conversations = judged.groupby(axis)["repeat"].nunique()
    enough = conversations[conversations >= MIN_FILLERS_FOR_TEST]
    return Cell.of({axis: int((conversations if enough.empty else enough).index.max())})


def _place(case: Case) -> tuple[object, ...]:
    """Return what a case has in common with the same question at the same point in the other arms."""
    context = case.context
    return context.repeat, context.cell, point_of(context), case.question, case.sample
