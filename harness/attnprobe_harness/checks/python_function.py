"""A user's own function as a check."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from attnprobe_harness.checks.kind import Answer, CheckKind
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import beside_file

OFFERED = ("text", "finished", "canary", "question", "judged", "tool_calls", "history")


def _function(value: Any, info: ValidationInfo) -> str | Callable[..., object]:
    if callable(value):
        return value
    home, _, name = str(value).rpartition(":")
    if not home or not name:
        raise ValueError(f"{value!r} names no function. Write checks.py:my_check or my.module:my_check.")
    return f"{beside_file(home, info) if home.endswith('.py') else home}:{name}"


def _function_name(value: Any) -> str:
    return value if isinstance(value, str) else f"<in memory>:{getattr(value, '__name__', 'function')}"


class PythonCheck(CheckKind):
    form = Annotated[str | Callable[..., object], PlainValidator(_function), PlainSerializer(_function_name)]
    may_forbid_markdown = runs_code = True

    def __init__(self, source: str | Callable[..., object]) -> None:
        self._name = source if isinstance(source, str) else getattr(source, "__name__", "function")
        self._function = _load(source) if isinstance(source, str) else source
        self._wanted = [
            name for name in list(inspect.signature(self._function).parameters)[1:] if name in OFFERED
        ]

    def __call__(self, answer: Answer) -> bool | None:
        if not answer.finished and "finished" not in self._wanted:
            return None  # The function would take the start of a reply for the whole of it.
        given = {name: getattr(answer, name) for name in self._wanted}
        if "history" in given:
            given["history"] = answer.history()
        if "tool_calls" in given:
            given["tool_calls"] = list(answer.tool_calls)
        try:
            verdict = self._function(answer.text, **given)
        except Exception as error:
            raise InputError(
                f"The check {self._name} raised {error!r} on the answer {answer.text[:80]!r}. "
                "Mend it and run again; the replies so far are kept."
            ) from error
        if isinstance(verdict, bool | np.bool_):
            return bool(verdict)
        if verdict is None and not answer.finished:
            return None
        raise InputError(f"The check {self._name} returned {verdict!r}. It must return True or False.")


def _load(source: str) -> Callable[..., object]:
    home, _, name = source.rpartition(":")
    try:
        names = runpy.run_path(home) if home.endswith(".py") else vars(importlib.import_module(home))
    except Exception as error:
        raise InputError(f"Cannot load the check {source}: {error!r}.") from error
    if not callable(names.get(name)):
        raise InputError(f"Cannot load the check {source}: {home} has no function {name}.")
    return names[name]
