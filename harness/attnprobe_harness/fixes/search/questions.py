"""Holds some of each rule's questions out, so that a fix is validated on questions that had no part in choosing it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.checks.text import normalize_text
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest

FEWEST_ON_A_SIDE = 2  # One question could not show that a result is not particular to it.


@dataclass(frozen=True, slots=True)
class QuestionSplit:
    """By rule id, the questions and counter-questions on each side. Those that are too few to split are on neither."""

    selection: dict[str, frozenset[str]]  # Only these may be used in an example.
    held_out: dict[str, frozenset[str]]  # No candidate is tried on these before it is validated.

    @classmethod
    def of(cls, suite: Suite, in_examples: Collection[str] = ()) -> Self:
        """Hold out half of each rule's questions at random, and never one of those `in_examples` of the user's.

        Raise InputError if an example has a question that the fix would have to be validated on.
        """
        used = {normalize_text(question).strip() for question in in_examples}
        selection, held_out = {}, {}
        for rule in suite.rules:
            sides = [
                _split(rule, group, used, suite.seed) for group in (rule.questions, rule.counter_questions)
            ]
            selection[rule.id] = frozenset(question for chosen, _ in sides for question in chosen)
            held_out[rule.id] = frozenset(question for _, kept in sides for question in kept)
        return cls(selection, held_out)

    def held_out_count(self, rule: Rule) -> int | None:
        """Return how many of the rule's own questions are held out, or None if it is tested on a log's messages."""
        return len(self.held_out[rule.id].intersection(rule.questions)) if rule.questions else None

    def in_selection(self, trials: pd.DataFrame) -> "pd.Series[bool]":
        """Return which trials ask a question that only selection may rely on."""
        return _asks_one_of(self.selection, trials)

    def in_held_out(self, trials: pd.DataFrame) -> "pd.Series[bool]":
        """Return which trials ask a question that selection must not see."""
        return _asks_one_of(self.held_out, trials)


def as_written(trials: pd.DataFrame) -> "pd.Series[str]":
    """Return each trial's question as the suite has it, with {canary} in place of the code."""
    pairs = zip(trials["question"], trials["canary"], strict=True)
    return pd.Series([question.replace(canary, CANARY) for question, canary in pairs], trials.index, object)


def _asks_one_of(questions: dict[str, frozenset[str]], trials: pd.DataFrame) -> "pd.Series[bool]":
    pairs = zip(trials["rule_id"], as_written(trials), strict=True)
    return pd.Series([question in questions[rule_id] for rule_id, question in pairs], trials.index, bool)


def _split(rule: Rule, questions: Sequence[str], used: set[str], seed: int) -> tuple[list[str], list[str]]:
    """Return the questions for selection and the held-out ones, or two empty lists if there are too few."""
    unused = [question for question in questions if normalize_text(question).strip() not in used]
    unused.sort(key=lambda question: digest("question", seed, question))
    held_out = unused[: math.ceil(len(questions) / 2)]
    selection = [question for question in questions if question not in held_out]
    if min(len(selection), len(held_out)) >= FEWEST_ON_A_SIDE:
        return selection, held_out
    if len(unused) < len(questions):
        raise InputError(
            f"An example asks a question that {rule.id} is tested on, so the model could copy the answer. "
            "Use another in the example, or give the rule more questions."
        )
    return [], []
