"""What every kind of check is given, and what it must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from attnprobe_harness.logs.conversation import Call, Message
from attnprobe_harness.parsing.base import Text

CANARY = "{canary}"


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    finished: bool = True
    canary: str = ""
    question: str = ""
    judged: bool | None = None
    tool_calls: Sequence[Call] = ()
    history: Callable[[], list[Message]] = list  # the prompt's messages, which are read only when asked for
    unescaped: str = ""  # of `text` that is JSON: its strings as they read
    is_json: bool = False  # The text is a call's arguments, so the spaces around its : and , mean nothing.
    other_texts: Sequence[str] = ()  # A regex is tried on each of these too.


class UnclearError(Exception):
    """A check cannot tell, though it has the whole answer."""


def strings_in(data: Any, with_keys: bool = True) -> Iterator[str]:
    """The values of JSON data, and its keys."""
    pending = [data]
    while pending:
        if isinstance(value := pending.pop(), dict):
            pending += [*value, *value.values()] if with_keys else value.values()
        elif isinstance(value, list):
            pending += value
        else:
            yield str(value)


class CheckKind(ABC):
    """One key of a rule's `check`, such as `contains`, with the value that the user gave it."""

    form: ClassVar[Any]  # the value's type, which pydantic validates
    options: ClassVar[tuple[str, ...]] = ()  # the keys that may stand beside it
    takes_canary: ClassVar[bool] = False  # {canary} in its value is filled in
    asks_for_its_value: ClassVar[bool] = False  # an obedient reply says those words
    may_forbid_markdown: ClassVar[bool] = False
    runs_code: ClassVar[bool] = False
    reads_only_the_start: ClassVar[bool] = False  # so a short max_tokens is enough
    guesses_early: ClassVar[bool] = False  # It may fail a cut-off answer on strong evidence that is no proof.

    def __init__(self, value: Any, **options: bool) -> None:
        self.value, self.given = value, options

    @abstractmethod
    def __call__(self, answer: Answer) -> bool | None:
        """Return None where there is no verdict, as when more text could change that of a cut-off answer."""


class Judged(CheckKind):
    form, takes_canary = Text, True

    def __call__(self, answer: Answer) -> bool | None:
        return answer.judged if answer.finished else None
