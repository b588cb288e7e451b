"""Calls the functions with which a suite imitates its application: `tool_results` and `compact`."""

import inspect
import json
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.functions import Function, file_fingerprint, function_name, load_function

# This returns the JSON value that a run has stored under a key. If there is none, it computes and stores it first.
Memo = Callable[[str, Callable[[], Any]], Any]


class UserFunction:
    """A function of the user's. Its results are stored, so that a resumed run rebuilds the very same prompts."""

    def __init__(self, source: str | Function, key: str) -> None:
        """Load the function that the suite's `key` names."""
        self.name = f"{key} ({function_name(source)})"
        self._function = load_function(source, f"the {key} function")
        self._parameters = inspect.signature(self._function).parameters
        self.fingerprint = file_fingerprint(source, self._function)

    def __call__(self, memo: Memo, arguments: list[Any], optional: dict[str, Any]) -> Any:
        """Return the function's result as JSON data. It gets those of `optional` that it has parameters for."""
        named = {name: value for name, value in optional.items() if name in self._parameters}

        def compute() -> Any:
            try:
                result = self._function(*deepcopy(arguments), **deepcopy(named))
                return json.loads(json.dumps(result, default=str))
            except Exception as error:
                raise InputError(
                    f"The function of {self.name} raised {error!r}. Mend it and run again; the replies so far are kept."
                ) from error

        # An edit to a function that is held in memory cannot be seen, so its results are never reused.
        if self.fingerprint is None:
            return compute()
        return memo(digest(self.fingerprint, arguments, optional), compute)
