"""The results of one rule's history tests, and how a run keeps them. They hold no message text."""

from dataclasses import asdict, dataclass
from typing import Literal

from pydantic import TypeAdapter

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.explain.cell_choice import trials_to_explain
from attnprobe_harness.explain.history.comparison import Comparison
from attnprobe_harness.explain.history.conclusions import CarrierConclusion, SlipConclusion
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.meta import HistoryTestsMeta
from attnprobe_harness.store.replies import timestamp_now
from attnprobe_harness.store.tables import RunTables, sweep_hash

WhyNotRun = Literal["no_history", "no_later_turn", "no_slip"]


@dataclass(frozen=True, slots=True)
class CarrierTest:
    """Whether the rule or the model's own replies carry the behaviour. summary.json has these fields by name."""

    conclusion: CarrierConclusion = "unclear"
    not_run: WhyNotRun | None = None
    length: int | None = None  # The tested cell has either a length or a turn.
    turn: int | None = None
    without_rule: Comparison | None = None
    without_replies: Comparison | None = None
    without_both: Comparison | None = None


@dataclass(frozen=True, slots=True)
class SlipTest:
    """Whether one disobedient reply leads to more. summary.json has these fields by name."""

    conclusion: SlipConclusion = "unclear"
    not_run: WhyNotRun | None = None
    same_question: bool = False  # If true, the later turns ask the very question that the slip answers.
    after_slip: Comparison | None = None


@dataclass(frozen=True, slots=True)
class HistoryTests:
    """Both tests on one rule."""

    carrier: CarrierTest
    slip: SlipTest
    prohibition: bool  # If true, doing nothing obeys the rule, and each conversation counts as one trial.
    held_again: bool  # If true, the unchanged conversations were not the run's stored ones, but new ones.


def to_stored(tests: HistoryTests, tables: RunTables, rule: Rule) -> HistoryTestsMeta:
    """Return the results as the run's meta holds them. `tables` are those of the sweep that they explain."""
    return HistoryTestsMeta(described=timestamp_now(), sweep=_state_hash(tables, rule), result=asdict(tests))


def current_history_tests(tables: RunTables, rule: Rule) -> HistoryTests | None:
    """Return the rule's stored results, or None if it has none or the sweep has changed since."""
    stored = (tables.meta.history_tests or {}).get(rule.id)
    if stored is None or stored["sweep"] != _state_hash(tables, rule):
        return None
    return TypeAdapter(HistoryTests).validate_python(stored["result"])


def _state_hash(tables: RunTables, rule: Rule) -> str:
    """Hash the sweep and how it is scored. An edited check may change the tests' verdicts, and none of the sweep's."""
    meta = tables.meta
    scoring = rule.model_dump(mode="json", include={"check", "applies", "kind"}, exclude_defaults=True)
    judge = meta.judge["fingerprint"] if meta.judge and rule.rubric else None
    return digest(sweep_hash(trials_to_explain(tables, rule)), scoring, meta.suite.score_first, judge)
