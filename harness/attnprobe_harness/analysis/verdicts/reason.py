"""One reason why a rule fails or is undecided."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Reason:
    kind: str  # Programs rely on these names, which docs/verdicts.md lists.
    outcome: Literal["fails", "undecided"]
    message: str
    step: str = ""  # Every reason for `undecided` has the one step that would settle it.

    @property
    def text(self) -> str:
        return f"{self.message} {self.step}".rstrip()


def doubt(kind: str, message: str, step: str) -> Reason:
    return Reason(kind, "undecided", message, step)
