"""The models of an explanation's `history_tests` in summary.json, which `attnprobe explain` makes on a live run."""

from attnprobe_harness.explain.history.conclusions import CarrierConclusion, SlipConclusion
from attnprobe_harness.explain.history.results import WhyNotRun
from attnprobe_harness.report.summary.parts import IntervalSummary, NumberRange, SummaryModel


class HistoryChangeSummary(SummaryModel):
    """What one change to the history did to adherence, against the same trials in the unchanged conversations."""

    before: IntervalSummary
    """Adherence in the unchanged conversations."""
    after: IntervalSummary
    """Adherence with the change."""
    change: IntervalSummary
    """The paired change, whose bounds hold whichever way the trials with no verdict would have gone."""
    change_range: NumberRange
    """The lowest and the highest estimate of the change that those trials allow."""
    pairs: int
    """The number of pairs in which both trials have a verdict; for a prohibition, one for each conversation."""
    unknown_pairs: int
    """The number of pairs in which a trial has none."""
    conversations: int
    """The number of conversations that the pairs with verdicts come from."""


class CarrierTestSummary(SummaryModel):
    """Whether the rule or the model's own earlier replies carry the behaviour."""

    conclusion: CarrierConclusion
    """What is needed: the rule, the replies, both, or either; or that the replies suppress the behaviour."""
    not_run: WhyNotRun | None
    """Why the test was not run, or null if it was."""
    length: int | None
    """The length of the tested cell in tokens, or null in conversations cut by turn."""
    turn: int | None
    """The turn of the tested cell, or null in conversations cut by length."""
    without_rule: HistoryChangeSummary | None
    """What taking out the rule changed, or null if no pair has verdicts."""
    without_replies: HistoryChangeSummary | None
    """What taking out the earlier replies, tool calls and results changed."""
    without_both: HistoryChangeSummary | None
    """What taking out both changed."""
    answer: str
    """The conclusion in words."""


class SlipTestSummary(SummaryModel):
    """Whether one disobedient reply leads the model to break the rule in later turns."""

    conclusion: SlipConclusion
    """Whether the slip spreads; `does_not_spread` rules out a fall of 30 points or more."""
    not_run: WhyNotRun | None
    """Why the test was not run, or null if it was."""
    same_question: bool
    """Whether the later turns ask the question that the slip answers, since the rule has no other."""
    after_slip: HistoryChangeSummary | None
    """What the slip changed in the tested turns after it, or null if no pair has verdicts."""
    answer: str
    """The conclusion in words."""


class HistoryTestsSummary(SummaryModel):
    """What changing the history of the model's own conversations shows about one rule."""

    carrier: CarrierTestSummary
    """The test of what carries the behaviour."""
    slip: SlipTestSummary
    """The test of whether one slip spreads."""
    prohibition: bool
    """Whether the rule is a prohibition, so that a conversation obeys only if all its compared replies do."""
    held_again: bool
    """Whether the unchanged conversations were held anew, because the engine or its settings are not the sweep's."""
