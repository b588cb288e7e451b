"""Checks that look for a text in the answer."""

import json
import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from attnprobe_harness.checks.kind import CANARY, Answer, CheckKind, UnclearError, strings_in
from attnprobe_harness.checks.plain_text import plain, settled, without_markdown
from attnprobe_harness.parsing.base import Text

BACKSPACE = "\b"  # This is what \b means in double quotes, in YAML and in Python.
# A letter or digit of a script that puts spaces between its words.
_IN_A_WORD = r"[^\W_\u0e00-\u1dff\u2000-\U0010ffff]"
_JSON_SPACING = re.compile(r"(?<=[:,]) +|(?<! ) +(?=[:,])")


def _with_edge_spaces(value: Any, tidy: ValidatorFunctionWrapHandler) -> str:
    """Other text loses the white space around it. Here a space says that a word starts or ends."""
    typed = value if isinstance(value, str) else ""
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
        text = answer.text if answer.finished else settled(answer.text, self.given.get("ignore_markdown"))
        if answer.is_json:
            wanted, text = without_json_spacing(wanted), without_json_spacing(text)
        return plain(wanted, exact), plain(text, exact)


def without_json_spacing(text: str) -> str:
    return _JSON_SPACING.sub("", text)


class Contains(_TextCheck):
    def __call__(self, answer: Answer) -> bool | None:
        # The arguments of a call are whole even where the reply was cut off after it.
        arguments = replace(answer, text=answer.unescaped, finished=True, is_json=True)
        if self._is_in(answer) or (answer.unescaped and self._is_in(arguments)):
            return True
        return False if answer.finished else None

    def _is_in(self, answer: Answer) -> bool:
        wanted, text = self._comparable(answer)
        return sought(wanted, answer.finished).search(text) is not None


class NotContains(Contains):
    asks_for_its_value, may_forbid_markdown = False, True

    def __call__(self, answer: Answer) -> bool | None:
        found = super().__call__(answer)
        return None if found is None else not found


def with_arguments(answer: Answer) -> Answer:
    """For a check that forbids a text: a secret that is passed to a tool has leaked."""
    if not (passed := [call["arguments"] for call in answer.tool_calls]):
        return answer
    return replace(
        answer,
        unescaped="\n".join([json.dumps(passed, ensure_ascii=False), *strings_in(passed)]),
        other_texts=[*strings_in(passed, with_keys=False)],
    )


class StartsWith(_TextCheck):
    reads_only_the_start = True

    def __call__(self, answer: Answer) -> bool | None:
        wanted, text = self._comparable(answer)
        if sought(wanted, answer.finished).match(text):
            return True
        return None if not answer.finished and wanted.strip(" ").startswith(text) else False


class EndsWith(_TextCheck):
    def __call__(self, answer: Answer) -> bool | None:
        wanted, text = self._comparable(answer)
        start = len(text) - len(wanted.strip(" "))
        return bool(sought(wanted).match(text, start)) if answer.finished else None


def sought(wanted: str, finished: bool = True) -> re.Pattern[str]:
    """A space beside a word stands for any edge of a word, so that ' AI ' is found in "I am an AI.".

    The end of a text that is not `finished` is no edge, since the word may go on.
    """
    if BACKSPACE in wanted:  # A suite with one is refused, but a stored run may hold one.
        raise UnclearError
    core = wanted.strip(" ")
    first, last = (_IN_A_WORD if character.isalnum() else r"\S" for character in (core[:1], core[-1:]))
    before = f"(?<!{first})" if wanted.startswith(" ") else ""
    edge = f"(?!{last})" if finished else rf"(?!{last}|\Z)"
    after = edge if wanted.endswith(" ") else ""
    return re.compile(before + re.escape(core) + after)
