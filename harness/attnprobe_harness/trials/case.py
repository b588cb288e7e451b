"""What a suite asks for, before any prompt is built: conditions, their contexts, and the cases asked on those.

A cell is one prompt length and rule position, or one conversation turn. An arm is a variant of the prompt, such as
one with a reminder. A repeat is one pass over all cells, with its own filler text or conversation.
"""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.fixes.fix_set import SteeredRules
from attnprobe_harness.parsing.numbers import Depth, DepthUnit
from attnprobe_harness.trials.arms import BASELINE, SWEEP, Arm
from attnprobe_harness.trials.cell import Cell

LATER_CASE_MARK = "."  # Only the id of a case that was not planned holds this.


@dataclass(frozen=True, slots=True, eq=False)
class Condition:
    """A rule in one arm and one cell."""

    rule: Rule
    arm: Arm
    cell: Cell


@dataclass(frozen=True, slots=True, eq=False)
class Context(Condition):
    """A condition in one repeat. It describes a prompt up to its question, and holds none of its tokens."""

    repeat: int
    label: str  # This names the context in messages to the user.
    canary: str  # This is the repeat's secret code, which takes the place of {canary}.
    prompt_version: str  # This hashes the texts that the user wrote, such as the rule and the system prompt.
    config_hash: str  # This hashes all that the requests are built from, so a resume need not build them.
    columns: Mapping[str, object]  # These are export columns that only the context's source knows.
    # Contexts that agree in this, the cell and the repeat have the same prompt, whatever their rules are.
    prompt_key: str
    length: int  # This is the prompt's length in tokens, also where the cell has no filler.
    # Contexts that agree in this, the repeat and the noise density start with the same tokens.
    prefix_id: int
    shared_prefix_tokens: int  # This many of its tokens can come from a cache of that common start.
    has_shared_prefix: bool  # It is true if several requests start with this context.
    shares_replies: bool  # If true, other rules may be scored on its replies, even on sampled ones.
    last_message: str = ""  # This is the logged message that a case with no question answers.
    steering: SteeredRules | None = None  # A fix may steer attention to some of the prompt's rules.
    fixed_rules: Sequence[Rule] = ()  # The suite's fixes act on these rules of the prompt, in these wordings.

    @property
    def uncached_tokens(self) -> int:
        """Return how many tokens must be computed even when the shared prefix is cached."""
        return self.length - self.shared_prefix_tokens

    @property
    def prefix_group(self) -> Hashable:
        """Return a key that is equal for contexts which can share a cached prefix."""
        if not self.cell.length_or_turn:
            return self.rule.id  # With no filler, a rule's repeats may be the very same prompt.
        return self.repeat, self.cell.noise_density, self.prefix_id

    def seed_key(self, case: "Case") -> object:
        """Return what decides the seed with which a case's reply is sampled."""
        return case.id


@dataclass(frozen=True, slots=True)
class Case:
    """One question on one context, which becomes a trial when a model answers it."""

    id: str  # It is the same on every model, so that trials can be paired.
    context: Context
    arm: Arm  # It is the context's arm, except for an extra question, such as one that asks to recall the rule.
    sample: int  # This numbers the replies that are sampled for the same prompt, from 0.
    question: str  # This is as the suite wrote it. It is empty where a log's own message is replayed.

    @property
    def last_message(self) -> str:
        """Return the message that the model replies to."""
        return self.question.replace(CANARY, self.context.canary) or self.context.last_message

    def columns(self) -> dict[str, object]:
        """Return the columns that a run stores for the case."""
        context = self.context
        place = {**context.cell.columns(), "repeat": context.repeat, "sample": self.sample, **context.columns}
        return {"case_id": self.id, "rule_id": context.rule.id, "arm": self.arm, "cell": json.dumps(place)}


def later_case_id(planned_id: str, turn: int, step: int) -> str:
    """Return the id of a case that a live conversation adds to a planned one, such as a later step of its turn."""
    return f"{planned_id}{LATER_CASE_MARK}{turn}{LATER_CASE_MARK}{step}"


def is_planned(case_id: str) -> bool:
    """Return whether the case was known before any reply, as all are but some of a live conversation's."""
    return LATER_CASE_MARK not in case_id


def planned_case_id(case_id: str) -> str:
    """Return the id of the planned case that a case was added to, or its own if it was planned."""
    return case_id.partition(LATER_CASE_MARK)[0]


def by_context(cases: Iterable[Case]) -> dict[Context, list[Case]]:
    """Group the cases by context. Those of one context must be next to each other."""
    return {context: list(group) for context, group in groupby(cases, attrgetter("context"))}


def by_prompt(cases: Iterable[Case]) -> list[list[Case]]:
    """Group the cases whose contexts are the same prompt, as when several rules quote one system prompt."""
    groups: dict[Hashable, list[Case]] = {}
    for context, context_cases in by_context(cases).items():
        groups.setdefault((context.prompt_key, context.cell, context.repeat), []).extend(context_cases)
    return list(groups.values())


def condition_label(rule_id: str, arm: str, cell: Cell, depth_unit: DepthUnit) -> str:
    """Return a condition's name for messages, such as "door at 8k tokens, depth 50%, reminder arm"."""
    cell_label = cell.label(lambda depth: str(Depth(depth, depth_unit)))
    parts = [f"at {cell_label}"] if cell.length_or_turn else ["with no filler", cell_label]
    if arm not in (SWEEP, BASELINE):
        parts.append(f"{arm} arm")
    return f"{rule_id} {', '.join(filter(None, parts))}"
