"""The `python` check, which calls a user's own function."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from attnprobe_harness.checks.base import Answer, CheckKind
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import resolve_path, typed_as

# After the answer's text, the function may take parameters with these names. They are fields of `Answer`.
OPTIONAL_PARAMETERS = ("text", "finished", "canary", "question", "judged", "tool_calls", "history")


def _parse_reference(value: Any, info: ValidationInfo) -> str | Callable[..., object]:
    """Return a function as it is, or a reference such as checks.py:name with its path made absolute."""
    if callable(value):
        return value
    location, _, name = str(value).rpartition(":")
    if not location or not name:
        raise ValueError(f"{value!r} names no function. Write checks.py:my_check or my.module:my_check.")
    if location.endswith(".py"):
        location = str(resolve_path(location, info))
    return f"{location}:{name}"


def _serialize_reference(value: Any) -> str:
    """Return the text to store for the check. A function object gets a label that cannot be loaded again."""
    return value if isinstance(value, str) else f"<in memory>:{getattr(value, '__name__', 'function')}"


class PythonCheck(CheckKind):
    """Passes if a function, named as checks.py:name or my.module:name, returns True for the answer."""

    form = Annotated[
        str | Callable[..., object],
        PlainValidator(_parse_reference),
        PlainSerializer(_serialize_reference),
        typed_as({"type": "string", "pattern": ".:."}),
    ]
    may_forbid_markdown = True
    runs_code = True

    def __init__(self, source: str | Callable[..., object]) -> None:
        self._name = source if isinstance(source, str) else getattr(source, "__name__", "function")
        self._function = _load_function(source) if isinstance(source, str) else source
        later_parameters = list(inspect.signature(self._function).parameters)[1:]
        self._parameters = [name for name in later_parameters if name in OPTIONAL_PARAMETERS]

    def __call__(self, answer: Answer) -> bool | None:
        """Return the function's verdict. Raises InputError if the function fails or gives none."""
        if not answer.finished and "finished" not in self._parameters:
            return None  # The function would take the start of a reply for the whole of it.
        arguments = {name: getattr(answer, name) for name in self._parameters}
        if "history" in arguments:
            arguments["history"] = answer.history()
        if "tool_calls" in arguments:
            arguments["tool_calls"] = list(answer.tool_calls)
        try:
            verdict = self._function(answer.text, **arguments)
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


def _load_function(reference: str) -> Callable[..., object]:
    """Run the file, or import the module, that a reference names, and return its function."""
    location, _, name = reference.rpartition(":")
    try:
        is_file = location.endswith(".py")
        namespace = runpy.run_path(location) if is_file else vars(importlib.import_module(location))
    except Exception as error:
        raise InputError(f"Cannot load the check {reference}: {error!r}.") from error
    if not callable(namespace.get(name)):
        raise InputError(f"Cannot load the check {reference}: {location} has no function {name}.")
    return namespace[name]
