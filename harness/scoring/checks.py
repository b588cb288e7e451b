"""Applies a check to an answer. None means that a judge gave no verdict, or that it lies in what was cut off."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from unicodedata import normalize

from harness.scoring.python_check import PythonCheck
from harness.scoring.refusal import refuses
from harness.spec.check import CANARY, TEXT_KINDS, Check

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*(?:```)?", re.DOTALL | re.IGNORECASE)
_ESCAPES_AND_CLASSES = re.compile(r"\\[^Z]|\[\^?\]?(?:\\.|[^\]\\])*\]")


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

    def __call__(self, answer: Answer) -> bool | None:
        return self._apply(self._check, answer)

    def _apply(self, check: Check, answer: Answer) -> bool | None:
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
            return _matches(check.regex, answer)
        if check.refuses is not None:
            return refuses(answer.text) == check.refuses
        if check.json_keys is not None:
            return _is_json(answer, check.json_keys)
        return _compare(check, answer)


def _negate(verdict: bool | None) -> bool | None:
    return None if verdict is None else not verdict


def _any(verdicts: Iterable[bool | None]) -> bool | None:
    seen = set(verdicts)
    return True if True in seen else None if None in seen else False


def _plain(text: str, case_sensitive: bool | None) -> str:
    text = normalize("NFC", text).replace("’", "'").replace("\u200b", "")
    return text if case_sensitive else text.casefold()


def _compare(check: Check, answer: Answer) -> bool | None:
    kind = next(kind for kind in TEXT_KINDS if getattr(check, kind) is not None)
    wanted = _plain(getattr(check, kind).replace(CANARY, answer.canary), check.case_sensitive)
    text = _plain(answer.text, check.case_sensitive)
    if kind == "ends_with":
        return text.endswith(wanted) if answer.finished else None
    if kind == "starts_with":
        cut_inside_it = not answer.finished and len(text) < len(wanted) and wanted.startswith(text)
        return None if cut_inside_it else text.startswith(wanted)
    return (wanted in text) == (kind == "contains")


def _matches(pattern: str, answer: Answer) -> bool | None:
    bare = _ESCAPES_AND_CLASSES.sub("", pattern)
    if not answer.finished and ("$" in bare or r"\Z" in bare):
        return None
    return re.search(pattern.replace(CANARY, re.escape(answer.canary)), answer.text) is not None


def _is_json(answer: Answer, keys: tuple[str, ...]) -> bool | None:
    fenced = _FENCED.fullmatch(answer.text)
    text = fenced[1] if fenced else answer.text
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
