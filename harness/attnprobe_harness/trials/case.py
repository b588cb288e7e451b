"""What a suite asks for, before any prompt is built."""

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.fixes.fix_set import SteeredRules
from attnprobe_harness.parsing.numbers import Depth, DepthUnit
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP, Arm
from attnprobe_harness.trials.cell import Cell


@dataclass(frozen=True, slots=True, eq=False)
class Condition:
    """A rule in one arm and one cell."""

    rule: Rule
    arm: Arm
    cell: Cell


@dataclass(frozen=True, slots=True, eq=False)
class Context(Condition):
    """A condition in one repeat: a prompt up to its question."""

    repeat: int
    label: str
    canary: str
    prompt_version: str
    config_hash: str  # hashes all that its requests are built from, so a resume need not build them
    columns: Mapping[str, object]  # export columns that only its source knows
    text: str  # without filler. Rules that agree in it, the cell and the repeat can share their replies
    length: int  # of the prompt, also where the cell has no filler
    prefix_id: int  # contexts of one repeat, density and trunk start alike
    shared_prefix_tokens: int  # the filler tokens that it shares with them
    has_shared_prefix: bool  # whether several requests start with it
    shared: bool  # whether other rules may be scored on its replies, also on sampled ones
    last_message: str = ""  # of a log, which a case with no question answers
    steering: SteeredRules | None = None  # by a fix

    @property
    def fresh_tokens(self) -> int:
        return self.length - self.shared_prefix_tokens

    @property
    def prefix_group(self) -> Hashable:
        """With no filler, a rule's repeats may be the very same prompt."""
        return (
            (self.repeat, self.cell.noise_density, self.prefix_id)
            if self.cell.length_or_turn
            else self.rule.id
        )


@dataclass(frozen=True, slots=True)
class Case:
    """One trial to be. Its id is the same on every model."""

    id: str
    context: Context
    arm: Arm  # a context's recall question is an arm of its own
    sample: int
    question: str  # as the suite has it, or empty where a log's own message is replayed

    @property
    def last_message(self) -> str:
        return self.question.replace(CANARY, self.context.canary) or self.context.last_message

    def columns(self) -> dict[str, object]:
        context = self.context
        place = {**context.cell.columns(), "repeat": context.repeat, "sample": self.sample, **context.columns}
        return {"case_id": self.id, "rule_id": context.rule.id, "arm": self.arm, "cell": json.dumps(place)}


def by_context(cases: Iterable[Case]) -> dict[Context, list[Case]]:
    return {context: list(own) for context, own in groupby(cases, attrgetter("context"))}


def by_prompt(cases: Iterable[Case]) -> list[list[Case]]:
    """Those of contexts that are one prompt, as when several rules quote one system prompt."""
    groups: dict[Hashable, list[Case]] = {}
    for context, own in by_context(cases).items():
        groups.setdefault((context.text, context.cell, context.repeat), []).extend(own)
    return list(groups.values())


def condition_label(rule_id: str, arm: str, cell: Cell, depth_unit: DepthUnit) -> str:
    place = cell.label(lambda depth: str(Depth(depth, depth_unit)))
    parts = [f"at {place}"] if cell.length_or_turn else ["with no filler", place]
    return f"{rule_id} " + ", ".join(
        filter(None, [*parts, None if arm in (SWEEP, BASELINE) else f"{arm} arm"])
    )
