"""The interface that every kind of check implements, and the answer that a check is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from attnprobe_harness.logs.conversation import Call, Message
from attnprobe_harness.parsing.base import Text

CANARY = "{canary}"  # In a suite's texts, this stands for a random code that is new in each repeat.


@dataclass(frozen=True, slots=True)
class Answer:
    """A reply without its reasoning, and what a check may need to know about its trial."""

    text: str
    finished: bool = True  # It is false if the reply was cut off at `max_tokens`.
    canary: str = ""
    question: str = ""
    judged: bool | None = None  # This is the judge's verdict, if the rule has a rubric.
    tool_calls: Sequence[Call] = ()
    history: Callable[[], list[Message]] = list  # It returns the prompt's messages, which are read on demand.
    decoded_json_strings: str = (
        ""  # This has the strings of any JSON, such as a call's arguments, with escapes decoded.
    )
    is_json: bool = False  # The text is a call's arguments, so the spaces around its : and , mean nothing.
    other_texts: Sequence[str] = ()  # A regex is tried on each of these too.


class UnclearError(Exception):
    """A check cannot tell whether an answer passes, although it has the whole answer."""


def strings_in(data: Any, with_keys: bool = True) -> Iterator[str]:
    """Yield as text each scalar at any depth of JSON data and, if `with_keys` is true, each key."""
    pending = [data]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if with_keys:
                pending += value.keys()
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        else:
            yield str(value)


class CheckKind(ABC):
    """One key of a rule's `check`, such as `contains`, with the value that the user gave it.

    Each subclass is listed in `CHECKS`. The first paragraph of its docstring is what an editor shows for the key.
    """

    form: ClassVar[Any]  # This is the type that the value is validated as.
    options: ClassVar[tuple[str, ...]] = ()  # These keys, such as `case_sensitive`, may stand beside it.
    takes_canary: ClassVar[bool] = False  # If true, {canary} in its value is filled in.
    asks_for_its_value: ClassVar[bool] = False  # If true, its value is text that an obedient reply says.
    may_forbid_markdown: ClassVar[bool] = False  # If true, a failure is not retried with Markdown removed.
    runs_code: ClassVar[bool] = False  # If true, it runs the user's own Python.
    reads_only_the_start: ClassVar[bool] = False  # If true, a short `max_tokens` is enough.
    may_fail_without_proof: ClassVar[bool] = (
        False  # If true, it may fail a cut-off answer on evidence short of proof.
    )

    def __init__(self, value: Any, **options: bool) -> None:
        self.value = value
        self.case_sensitive = options.get("case_sensitive", False)
        self.ignore_markdown = options.get("ignore_markdown", False)

    @abstractmethod
    def __call__(self, answer: Answer) -> bool | None:
        """Return whether the answer passes, or None for no verdict, as when more text could change it."""


class Judged(CheckKind):
    """Passes if the suite's judge finds that the answer meets this rubric."""

    form = Text
    takes_canary = True

    def __call__(self, answer: Answer) -> bool | None:
        return answer.judged if answer.finished else None
