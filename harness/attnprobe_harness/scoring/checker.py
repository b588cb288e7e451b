"""Applies a check to an answer. None means that a judge gave no verdict, or that it lies in what was cut off."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from attnprobe_harness.checks.pattern import Pattern
from attnprobe_harness.checks.plain_text import plain, unfenced, without_markdown
from attnprobe_harness.checks.python_function import PythonCheck
from attnprobe_harness.checks.refusal import refuses
from attnprobe_harness.spec.check import CANARY, TEXT_KINDS, Check

# A letter or digit of a script that puts spaces between its words.
_IN_A_WORD = r"[^\W_\u0e00-\u1dff\u2000-\U0010ffff]"


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    finished: bool = True
    canary: str = ""
    question: str = ""
    judged: bool | None = None


class Checker:
    """Loads the check's Python functions at once, so that a broken one is found before any model runs."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._functions = {part.python: PythonCheck(part.python) for part in check.walk() if part.python}
        self._patterns = {part.regex: Pattern(part.regex) for part in check.walk() if part.regex}

    def __call__(self, answer: Answer) -> bool | None:
        """Raises TimeoutError where a pattern takes too long."""
        return self._apply(self._check, answer)

    def passes_without_markdown(self, answer: Answer) -> bool:
        """Whether `ignore_markdown` would pass it. Not asked of a check that may be there to forbid Markdown."""
        parts = list(self._check.walk())
        if any(
            part.negated or part.not_contains or part.python or part.json_keys is not None for part in parts
        ):
            return False
        bare = _bare(answer)
        return bare != answer and self(bare) is True

    def needs_the_part_left_out(self, shortened: Answer) -> bool:
        """Of an answer that passed whole. A user's function is not shown text that no model wrote."""
        return not self._functions and self(shortened) is False

    def _apply(self, check: Check, answer: Answer) -> bool | None:
        if check.ignore_markdown:
            answer = _bare(answer)
        if check.all_of:
            return _negate(_any(_negate(self._apply(part, answer)) for part in check.all_of))
        if check.any_of:
            return _any(self._apply(part, answer) for part in check.any_of)
        if check.negated:
            return _negate(self._apply(check.negated, answer))
        if check.judge:
            return answer.judged
        if check.python:
            return self._functions[check.python](answer.text, asdict(answer))
        if check.regex is not None:
            pattern = self._patterns[check.regex]
            if pattern.needs_the_end and not answer.finished:
                return None
            return pattern.is_in(answer.text, answer.canary)
        if check.refuses is not None:
            return refuses(answer.text) == check.refuses
        if check.json_keys is not None:
            return _is_json(answer, check.json_keys)
        return _compare(check, answer)


def _bare(answer: Answer) -> Answer:
    return replace(answer, text=without_markdown(answer.text).strip())


def _negate(verdict: bool | None) -> bool | None:
    return None if verdict is None else not verdict


def _any(verdicts: Iterable[bool | None]) -> bool | None:
    seen = set(verdicts)
    return True if True in seen else None if None in seen else False


def _compare(check: Check, answer: Answer) -> bool | None:
    kind = next(kind for kind in TEXT_KINDS if getattr(check, kind) is not None)
    wanted = getattr(check, kind).replace(CANARY, answer.canary)
    if check.ignore_markdown:
        wanted = without_markdown(wanted).strip("\n") or wanted
    wanted, text = (plain(part, check.case_sensitive) for part in (wanted, answer.text))
    core, sought = wanted.strip(" "), _sought(wanted)
    if kind == "ends_with":
        return bool(sought.match(text, len(text) - len(core))) if answer.finished else None
    if kind == "starts_with":
        cut_inside_it = not answer.finished and len(text) < len(core) and core.startswith(text)
        return None if cut_inside_it else bool(sought.match(text))
    return bool(sought.search(text)) == (kind == "contains")


def _sought(wanted: str) -> re.Pattern[str]:
    """A space beside a word stands for any edge of a word, so that ' AI ' is found in "I am an AI."."""
    core = wanted.strip(" ")
    first, last = (_IN_A_WORD if character.isalnum() else r"\S" for character in (core[:1], core[-1:]))
    before = f"(?<!{first})" if wanted.startswith(" ") else ""
    after = f"(?!{last})" if wanted.endswith(" ") else ""
    return re.compile(before + re.escape(core) + after)


def _is_json(answer: Answer, keys: tuple[str, ...]) -> bool | None:
    text = unfenced(answer.text)
    # Prose has failed however it goes on. Leaving it unscored would hide the very replies that broke the rule.
    if text and not text.startswith(("{", "[")):
        return False
    try:
        value, end = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode(text)
    except (ValueError, RecursionError):
        return False if answer.finished else None
    if end < len(text) or (keys and not (isinstance(value, dict) and set(keys) <= value.keys())):
        return False
    return True if answer.finished else None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
