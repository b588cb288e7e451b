"""The `answers` check: the reply holds the right answer to the question that was asked."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from attnprobe_harness.checks.kind import CANARY, Answer, CheckKind
from attnprobe_harness.checks.plain_text import plain
from attnprobe_harness.checks.text import sought
from attnprobe_harness.parsing.base import OneOrMore, Text

Spellings = Annotated[tuple[Text, ...], Field(min_length=1), OneOrMore]


def _as_pairs(value: Any) -> Any:
    """A mapping is held as sorted pairs, so that a check stays hashable and the order does not matter."""
    if not isinstance(value, dict) or not value:
        raise ValueError("should map each question to its answer, as in {Which planet is largest?: Jupiter}.")
    return sorted(value.items(), key=lambda pair: str(pair[0]))


class Answers(CheckKind):
    """Its value maps each question to its answer, or to a list of the answer's spellings.

    A reply that also holds the answer to another question fails, or one list of all the answers would always pass.
    On a question that is not listed there is nothing to get wrong, so any reply passes.
    """

    form = Annotated[
        tuple[tuple[Text, Spellings], ...],
        BeforeValidator(_as_pairs),
        PlainSerializer(lambda pairs: {question: list(spellings) for question, spellings in pairs}),
    ]

    def __call__(self, answer: Answer) -> bool | None:
        key = {
            question.replace(CANARY, answer.canary): [
                plain(spelling.replace(CANARY, answer.canary)) for spelling in spellings
            ]
            for question, spellings in self.value
        }
        if (right := key.get(answer.question)) is None:
            return True
        text = plain(f"{answer.unescaped}\n{answer.text}")
        # A reply may repeat the words of its question, and one answer may be a part of another.
        expected = "\n".join([plain(answer.question), *right])
        others = {other for spellings in key.values() for other in spellings if not _holds(expected, other)}
        complete = text if answer.finished else re.sub(r"\w+\Z", "", text)  # the last word may go on
        if any(_holds(complete, other) for other in others):
            return False
        return any(_holds(text, spelling) for spelling in right) if answer.finished else None


def _holds(text: str, words: str) -> bool:
    return words in text and sought(f" {words} ").search(text) is not None
