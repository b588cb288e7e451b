"""The `number` check, which is mostly used on one argument of a tool call, such as an amount."""

import math
import re
from typing import Self

from pydantic import model_validator

from attnprobe_harness.checks.base import Answer, CheckKind
from attnprobe_harness.parsing.base import ConfigModel

_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")


class NumberBounds(ConfigModel):
    """The range in which a number must lie."""

    min: float | None = None
    """The lowest number that passes."""
    max: float | None = None
    """The highest number that passes."""

    @model_validator(mode="after")
    def _require_meaningful_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs a min or a max, as in {max: 100}.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("has a min above its max.")
        return self


class NumberCheck(CheckKind):
    """Passes if the answer is one plain number, such as 99.5, within these bounds."""

    form = NumberBounds

    def __call__(self, answer: Answer) -> bool | None:
        if not answer.finished:
            return None
        if not _NUMBER.fullmatch(answer.text.strip()):
            return False
        lowest = -math.inf if self.value.min is None else self.value.min
        highest = math.inf if self.value.max is None else self.value.max
        return bool(lowest <= float(answer.text) <= highest)
