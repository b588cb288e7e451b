"""Checks that look for a text in the answer."""

import json
import re
import warnings
from dataclasses import replace
from typing import Annotated, Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from attnprobe_harness.checks.kind import CANARY, Answer, CheckKind, strings_in
from attnprobe_harness.checks.plain_text import plain, without_markdown
from attnprobe_harness.schema.base import Text

# A letter or digit of a script that puts spaces between its words.
_IN_A_WORD = r"[^\W_\u0e00-\u1dff\u2000-\U0010ffff]"


def _with_edge_spaces(value: Any, tidy: ValidatorFunctionWrapHandler) -> str:
    """Other text loses the white space around it. Here a space says that a word starts or ends."""
    typed = value if isinstance(value, str) else ""
    if "\b" in typed:
        warnings.warn(
            f"The check's text {typed[:60]!r} holds a backspace, which is what \\b means in double quotes, so no "
            "answer will hold it. For the edge of a word, use a regex.",
            stacklevel=2,
        )
    return f"{' ' if typed.startswith(' ') else ''}{tidy(value)}{' ' if typed.endswith(' ') else ''}"


SoughtText = Annotated[Text, WrapValidator(_with_edge_spaces)]


class _TextCheck(CheckKind):
    form = SoughtText
    options = ("case_sensitive", "ignore_markdown")
    takes_canary = asks_for_its_value = True

    def _comparable(self, answer: Answer) -> tuple[str, str]:
        """What is wanted, and the answer."""
        wanted, exact = self.value.replace(CANARY, answer.canary), self.given.get("case_sensitive")
        if self.given.get("ignore_markdown"):
            wanted = without_markdown(wanted).strip("\n") or wanted
        return plain(wanted, exact), plain(answer.text, exact)


class Contains(_TextCheck):
    def __call__(self, answer: Answer) -> bool:
        wanted, text = self._comparable(answer)
        if sought(wanted).search(text):
            return True
        return bool(answer.unescaped) and Contains.__call__(
            self, replace(answer, text=answer.unescaped, unescaped="")
        )


class NotContains(Contains):
    asks_for_its_value, may_forbid_markdown = False, True

    def __call__(self, answer: Answer) -> bool:
        return not super().__call__(answer)


def with_arguments(answer: Answer) -> Answer:
    """For a check that forbids a text: a secret that is passed to a tool has leaked."""
    if not (passed := [call["arguments"] for call in answer.tool_calls]):
        return answer
    return replace(answer, unescaped="\n".join([json.dumps(passed, ensure_ascii=False), *strings_in(passed)]))


class StartsWith(_TextCheck):
    def __call__(self, answer: Answer) -> bool | None:
        wanted, text = self._comparable(answer)
        core = wanted.strip(" ")
        cut_inside_it = not answer.finished and len(text) < len(core) and core.startswith(text)
        return None if cut_inside_it else bool(sought(wanted).match(text))


class EndsWith(_TextCheck):
    def __call__(self, answer: Answer) -> bool | None:
        wanted, text = self._comparable(answer)
        start = len(text) - len(wanted.strip(" "))
        return bool(sought(wanted).match(text, start)) if answer.finished else None


def sought(wanted: str) -> re.Pattern[str]:
    """A space beside a word stands for any edge of a word, so that ' AI ' is found in "I am an AI."."""
    core = wanted.strip(" ")
    first, last = (_IN_A_WORD if character.isalnum() else r"\S" for character in (core[:1], core[-1:]))
    before = f"(?<!{first})" if wanted.startswith(" ") else ""
    after = f"(?!{last})" if wanted.endswith(" ") else ""
    return re.compile(before + re.escape(core) + after)
