"""The `ContextSource` interface, what a source returns, and the helpers that every source uses.

A context is a prompt up to its question, and a case is one question on it. A cell is one length and depth, or one
turn. A repeat is one pass over all cells, with its own filler text or conversation. The sweep is the main set of
cases, as opposed to the controls, such as the prompt without the rule.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message, Tool
from attnprobe_harness.logs.loaded import LoadedLogs
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.store.meta import ConversationsMeta
from attnprobe_harness.trials.arms import SWEEP
from attnprobe_harness.trials.case import Case, Condition, Context
from attnprobe_harness.trials.cell import Cell

if TYPE_CHECKING:
    from attnprobe_harness.contexts.live.source import LiveContexts

MAX_TRIALS = 2_000_000
MAX_UNFIT_CAUSES_SHOWN = 6

# By rule and cell, this gives a key for each repeat. Repeats with equal keys read the same text up to that cell.
TextKeys = Mapping[tuple[str, Cell], Mapping[int, Hashable]]


class TrialPlace(NamedTuple):
    """Where one trial of a run stands in its grid."""

    rule_id: str
    cell: Cell
    repeat: int
    turn: int


@dataclass(frozen=True, kw_only=True)
class PlannedCases:
    """The cases that a source has laid out, and what it learned while doing so."""

    cases: list[Case]
    lengths: list[int]  # These are the suite's lengths, with `max` as a number.
    # For each repeat, this is the first repeat that reads the same filler or conversation. Those count as one.
    fillers: list[int]
    # By rule, this many trials of the sweep are left out, since the rule does not apply to them.
    not_applicable: Counter[str]
    offered_tools: set[str]  # These are the names of the tools that the prompts offer.
    warnings: list[str]
    called_tools: list[str] | None = None  # Where logged replies are scored, they call these tools.
    replayed: ConversationsMeta | None = None  # It is None unless the suite has conversations.
    logs: LoadedLogs | None = None  # This is what was read, where the conversations come from log files.
    # By rule, an extra question or a self-report needs this many tokens beyond a cell's length and its reply.
    reserved_tokens: Mapping[str, int] = field(default_factory=dict)
    # By rule, the message that asks for a follow-up self-report adds this many tokens.
    follow_up_tokens: Mapping[str, int] = field(default_factory=dict)


class PromptOpening(NamedTuple):
    """What a context's prompt starts with, before any filler or history."""

    system: str  # This is the system prompt, or "" where a provider's cache does not hold it apart.
    tools: list[Tool] | None


class SelfReportSource(Protocol):
    """Builds the prompts that ask a model for a self-report: its own statement of whether it followed the rule."""

    def inline_self_report(self, context: Context) -> Prompt:
        """Return the context's prompt with a request for a self-report in place of a question."""

    def follow_up(self, condition: Condition, repeat: int) -> str:
        """Return the message that asks for a self-report after a reply."""


class ContextSource(ABC):
    """Lays out a suite's cases for one model, and builds what surrounds the rule in each: filler or a conversation.

    `spare_reply_tokens` may be called on a new source. Call `lay_out`, once, before any other method.
    """

    # If false, only `lay_out` shows how long the prompts are, and so whether `max_tokens` fits the window.
    knows_lengths_in_advance: ClassVar[bool]

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        self._suite = suite
        self._target = target
        self._settings = settings
        self._subset = subset

    @abstractmethod
    def lay_out(self, skip_unfit: bool, controls: bool) -> PlannedCases:
        """Return the cases, with or without those of the control arms.

        A prompt that cannot fit the model raises InputError, or with `skip_unfit` is left out with a warning.
        """

    @abstractmethod
    def spare_reply_tokens(self) -> int | None:
        """Return how far `max_tokens` could rise before a listed length stops fitting, or None if none fits."""

    @abstractmethod
    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        """Return the prompt, with its spans, for each question on that context."""

    def opening(self, context: Context) -> PromptOpening:
        """Return the start of the context's prompt, for estimates of the cost."""
        return PromptOpening("", self._suite.tools)

    @abstractmethod
    def history(self, case: Case) -> list[Message]:
        """Return the messages that a rule's `when` is shown, up to the case's last one."""

    @abstractmethod
    def judge_history_counter(self, tokenizer: Tokenizer) -> Callable[[Context], int]:
        """Return a function that gives the tokens of history that a judge model is shown for a context."""

    @abstractmethod
    def context_role(self) -> str:
        """Return where the long context stands in a prompt: "system", "user", "history" or "tool"."""

    @abstractmethod
    def system_prompts(self) -> Counter[str]:
        """Return the system prompts before any fix, with how common each is."""

    @abstractmethod
    def text_keys(self, planned: PlannedCases, places: Iterable[TrialPlace]) -> TextKeys | None:
        """Return a key for each repeat's text at those places, or None if no two repeats ever read the same text."""

    def why_no_trial(self, rule: Rule) -> str | None:
        """Return a sentence on why a rule has no trial, or None if only the rule's `when` can be the cause."""
        return None

    def conversation_ids(self) -> list[str] | None:
        """Return the id of each repeat's conversation, or None unless they come from the user's logs."""
        return None

    def live(self) -> "LiveContexts | None":
        """Return this source if its prompts hold the model's own replies, and so cannot be built in advance."""
        return None

    def self_reports(self) -> SelfReportSource | None:
        """Return what builds the prompts of self-reports, or None if this source has none."""
        return None


class WhenFilter:
    """Drops and counts the cases whose last message fails their rule's `when`, the check for whether it applies."""

    def __init__(self, suite: Suite) -> None:
        self._conditions = {rule.id: WhenCondition(rule.when) for rule in suite.rules if rule.when}
        self.left_out: Counter[str] = Counter()  # This counts the sweep's cases, by rule.

    def keep(self, cases: list[Case], source: ContextSource) -> list[Case]:
        """Filter one context's cases. Extra questions, such as the recall question, stay if any main one does."""
        if not cases:
            return cases
        context = cases[0].context
        applies = self._conditions.get(context.rule.id)
        if not applies:
            return cases
        main_cases = [case for case in cases if not case.arm.is_side_question]
        kept = [
            case
            for case in main_cases
            if applies(case.last_message, context.canary, partial(source.history, case))
        ]
        if context.arm == SWEEP:
            self.left_out[context.rule.id] += len(main_cases) - len(kept)
        if not kept:
            return []
        return kept + [case for case in cases if case.arm.is_side_question]


def resolved_lengths(suite: Suite, largest: int) -> list[int]:
    """Return the suite's distinct lengths in order, with `largest` in place of `max`."""
    return sorted({largest if length == "max" else length for length in suite.lengths or ()})


def smallest_margin(suite: Suite, largest: int) -> int | None:
    """Return how far below `largest` the longest listed length that fits is, or None if there is no such length."""
    fitting = [length for length in suite.lengths or () if length != "max" and length <= largest]
    return largest - max(fitting) if fitting else None


def refuse_too_many(trials: int) -> None:
    """Raise InputError if a plan of this many trials would be too large to hold."""
    if trials > MAX_TRIALS:
        raise InputError(f"The suite has {trials:,} trials, over the limit of {MAX_TRIALS:,}. Split it.")


def describe_unfit(labels_by_cause: Mapping[str, list[str]], noun: str, model: str) -> str:
    """Return a message that counts the cells or prompts that cannot fit the model, with a line for each cause."""
    total = sum(map(len, labels_by_cause.values()))
    lines = [f"{total:,} of the suite's {noun} cannot fit {model}:"]
    for cause, labels in list(labels_by_cause.items())[:MAX_UNFIT_CAUSES_SHOWN]:
        others = f" and {len(labels) - 1:,} more" if len(labels) > 1 else ""
        lines.append(f"  {labels[0]}{others}: {cause}")
    return "\n".join(lines)


def partial_quote_warning(rule: Rule) -> str:
    """Return the warning for a rule whose quote is only part of a sentence of the system prompt."""
    return (
        f"The quote of {rule.id} is part of a sentence. Where the rule is taken out, the rest "
        "stays behind and may still act as a rule. Quote the whole policy."
    )
