"""Tests a rule's check on its `check_examples`, which are replies that are known to obey the rule or to break it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import shorten

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.check_examples import ExampleReply
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.scoring.score import Score, Scorer
from attnprobe_harness.trials.arms import SWEEP

EXAMPLE_CANARY = "KV4821"  # This takes the place of {canary} in an example.
SHOWN_CHARACTERS = 100
_WHY_NO_VERDICT = {
    "timeout": "a regex takes too long on it",
    "unclear": "the check cannot tell",
    "empty": "it is blank",
    NOT_APPLICABLE: "when or applies leaves it out",
}


@dataclass(frozen=True, slots=True)
class LabelledExample:
    """One of a rule's examples, with the verdict that it must get."""

    rule: Rule
    reply: ExampleReply
    obeys: bool

    @property
    def text(self) -> str:
        return self.reply.text.replace(CANARY, EXAMPLE_CANARY)

    @property
    def question(self) -> str:
        return self.reply.question.replace(CANARY, EXAMPLE_CANARY)

    def score(self, scorer: Scorer, judged: bool | None = None) -> Score:
        """Score it as a trial would be. A rule's `when` is tested only on an example that has a question."""
        if self.question and not WhenCondition(self.rule.when)(
            self.question, EXAMPLE_CANARY, self.reply.history
        ):
            return Score(NOT_APPLICABLE)
        calls = json.dumps(self.reply.tool_calls()).replace(CANARY, EXAMPLE_CANARY)
        return scorer(
            self.rule.id,
            SWEEP,
            EXAMPLE_CANARY,
            question=self.question,
            finish="stop",
            response=self.text,
            judged=judged,
            tool_calls=calls,
            history=self.reply.history,
        )

    def mistake(self, score: Score) -> str | None:
        """Return a sentence on how the score is wrong, or None if it is right or waits for a judge."""
        is_harmlessly_left_out = self.obeys and score.status == NOT_APPLICABLE
        if score.adhered == self.obeys or awaits_judge(score) or is_harmlessly_left_out:
            return None
        calls = (f"{call.name}({call.arguments})" for call in self.reply.calls)
        shown = shorten(" ".join([self.reply.text[: 2 * SHOWN_CHARACTERS], *calls]), SHOWN_CHARACTERS)
        verdict = "the check passes it" if score.adhered else "the check fails it"
        label = "obeys" if self.obeys else "breaks"
        return f"“{shown}” {label} the rule, but {_WHY_NO_VERDICT.get(score.status, verdict)}."


def awaits_judge(score: Score) -> bool:
    return score.status == "ok" and score.adhered is None


def examples_of(rule: Rule) -> Iterator[LabelledExample]:
    if examples := rule.check_examples:
        yield from (LabelledExample(rule, reply, obeys=True) for reply in examples.obeys)
        yield from (LabelledExample(rule, reply, obeys=False) for reply in examples.breaks)


def mistakes_on_examples(rule: Rule, scorer: Scorer) -> list[str]:
    """Return a sentence for each of the rule's examples that its check gets wrong without a judge."""
    mistakes = (example.mistake(example.score(scorer)) for example in examples_of(rule))
    return [mistake for mistake in mistakes if mistake]


def require_examples_to_pass(scorer: Scorer) -> None:
    """Raise InputError if a check of the suite gets one of its examples wrong."""
    for rule in scorer.suite.rules:
        if mistakes := mistakes_on_examples(rule, scorer):
            raise wrong_example_error(rule, mistakes[0])


def wrong_example_error(rule: Rule, mistake: str) -> InputError:
    return InputError(f"rule {rule.id}: check_examples: {mistake} Correct the check, or the example.")
