"""What a suite comes to on one model, whether it has filler or conversations."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.store.meta import ConversationsMeta
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.case import Case, Condition, Context
from attnprobe_harness.trials.cell import Cell

MAX_TRIALS = 2_000_000
UNFIT_SHOWN = 6


# By rule and cell, this gives a key for each repeat. Repeats with equal keys read the same text up to that cell.
TextKeys = Mapping[tuple[str, Cell], Mapping[int, Hashable]]


class TrialPlace(NamedTuple):
    """Where one trial of a run stands in its grid."""

    rule_id: str
    cell: Cell
    repeat: int
    turn: int


class SelfReportSource(Protocol):
    def inline_self_report(self, context: Context) -> Prompt: ...

    def follow_up(self, condition: Condition, repeat: int) -> str:
        """The message that asks for a self-report after a reply."""


class ContextSource(ABC):
    """Builds what surrounds the rule in each case: filler, or a conversation."""

    @abstractmethod
    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        """Return the prompt, with its spans, for each question on that context."""

    @abstractmethod
    def history(self, case: Case) -> list[Message]:
        """Return the messages that a rule's `when` is shown, up to the case's last one."""

    @abstractmethod
    def system_prompts(self) -> Counter[str]:
        """Return the system prompts before any fix, with how common each is."""

    @abstractmethod
    def text_keys(self, planned: "PlannedCases", places: Iterable[TrialPlace]) -> TextKeys | None:
        """Return which repeats read the same text at those places, or None if no two ever do."""

    def conversation_ids(self) -> list[str] | None:
        """Return the id of each repeat's conversation, or None unless they come from the user's logs."""
        return None

    def self_reports(self) -> SelfReportSource | None:
        """Return what builds the prompts of self-reports, or None if this source has none."""
        return None


@dataclass(frozen=True, kw_only=True)
class PlannedCases:
    source: ContextSource
    cases: list[Case]
    lengths: list[int]
    fillers: list[int]  # for each repeat, the first one that reads the same text
    not_applicable: Counter[str]  # trials of the sweep, by rule
    tools: set[str]  # the names of all that are offered
    warnings: list[str]
    called: list[str] | None = None  # by the logged replies, where those are scored
    replayed: ConversationsMeta | None = None
    overhang: Mapping[str, int] = field(default_factory=dict)  # by rule, as in Window
    follow_up_tokens: Mapping[str, int] = field(default_factory=dict)


def refuse_too_many(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise InputError(f"The suite has {trials:,} trials, over the limit of {MAX_TRIALS:,}. Split it.")


class Applicable:
    """Keeps the cases that their rule's `when` lets through, and counts the others."""

    def __init__(self, suite: Suite, source: ContextSource) -> None:
        self._whens = {rule.id: WhenCondition(rule.when) for rule in suite.rules if rule.when}
        self._source, self.left_out = source, Counter[str]()

    def among(self, cases: list[Case]) -> list[Case]:
        """The cases of one context. Its recall and counter questions are asked if any other is."""
        if not cases or not (when := self._whens.get((context := cases[0].context).rule.id)):
            return cases
        asked = [case for case in cases if not case.arm.is_side_question]
        kept = [c for c in asked if when(c.last_message, context.canary, partial(self._source.history, c))]
        if context.arm == SWEEP:
            self.left_out[context.rule.id] += len(asked) - len(kept)
        return kept and [*kept, *(case for case in cases if case.arm.is_side_question)]


def describe_unfit(by_cause: Mapping[str, list[str]], what: str, model: str) -> str:
    lines = [
        f"  {places[0]}{f' and {len(places) - 1:,} more' if len(places) > 1 else ''}: {cause}"
        for cause, places in list(by_cause.items())[:UNFIT_SHOWN]
    ]
    return "\n".join(
        [f"{sum(map(len, by_cause.values())):,} of the suite's {what} cannot fit {model}:", *lines]
    )


def part_of_a_sentence(rule: Rule) -> str:
    return (
        f"The quote of {rule.id} is part of a sentence. Where the rule is taken out, the rest "
        "stays behind and may still act as a rule. Quote the whole policy."
    )
