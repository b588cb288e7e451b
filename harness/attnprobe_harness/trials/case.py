"""What a suite asks for, before any prompt is built."""

from __future__ import annotations

import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from attnprobe_harness.schema.numbers import Depth
from attnprobe_harness.spec.payloads import Payload
from attnprobe_harness.spec.suite import Rule

Arm = Literal["sweep", "baseline", "absent", "recall", "reminder"]


@dataclass(frozen=True, slots=True)
class Cell:
    rule: Rule
    arm: Arm
    length: int | None = None  # None with no filler
    depth: Depth | None = None
    payload: Payload | None = None
    density: float | None = None  # None with no filler

    def __str__(self) -> str:
        size = "with no filler" if self.length is None else f"at {self.length:,} tokens"
        place = f", depth {self.depth}" * bool(self.depth) + f", {self.arm} arm" * (
            self.arm in ("absent", "reminder")
        )
        return f"{self.rule.id} {size}{place}{f', payload {self.payload.id}' if self.payload else ''}"


@dataclass(frozen=True, slots=True)
class Case:
    """One trial to be. Its id is the same on every model."""

    id: str
    recipe: str  # hashes all that its request is built from, so a resume need not build it
    cell: Cell
    arm: Arm  # a cell's recall question is an arm of its own
    repeat: int
    sample: int
    question: str  # as the suite has it

    def columns(self) -> dict[str, object]:
        cell = self.cell
        place: dict[str, object] = {
            "length": cell.length,
            "depth": cell.depth.value if cell.depth else None,
            "noise_density": cell.density,
            "repeat": self.repeat,
            "sample": self.sample,
        }
        if payload := cell.payload:
            place |= {"payload_id": payload.id, "payload_type": payload.type, "payload_hash": payload.hash}
        return {"case_id": self.id, "rule_id": cell.rule.id, "arm": self.arm, "cell": json.dumps(place)}


@dataclass(frozen=True, slots=True)
class Context:
    """One cell in one repeat: the cases that share a prompt up to the question."""

    cell: Cell
    repeat: int
    cases: list[Case]
    length: int  # of the prompt, also where the cell has no filler
    trunk: int  # contexts of one repeat, density and trunk start alike
    fork: int  # the filler tokens that it shares with them

    @property
    def fresh_tokens(self) -> int:
        return self.length - self.fork

    @property
    def prefix_group(self) -> Hashable:
        """With no filler, a rule's repeats may be the very same prompt."""
        return (self.repeat, self.cell.density, self.trunk) if self.cell.length else self.cell.rule.id
