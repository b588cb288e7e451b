"""A user's own function as a check."""

from __future__ import annotations

import importlib
import inspect
import runpy
from collections.abc import Callable, Mapping

import numpy as np

from attnprobe_harness.errors import InputError


class PythonCheck:
    def __init__(self, source: str | Callable[..., object]) -> None:
        self._name = source if isinstance(source, str) else getattr(source, "__name__", "function")
        self._function = _load(source) if isinstance(source, str) else source
        self._wanted = list(inspect.signature(self._function).parameters)[1:]

    def __call__(self, answer: str, context: Mapping[str, object]) -> bool | None:
        try:
            verdict = self._function(answer, **{key: context[key] for key in self._wanted if key in context})
        except Exception as error:
            raise InputError(
                f"The check {self._name} raised {error!r} on the answer {answer[:80]!r}. "
                "Mend it and run again; the replies so far are kept."
            ) from error
        if isinstance(verdict, bool | np.bool_):
            return bool(verdict)
        if verdict is None and not context["finished"]:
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
