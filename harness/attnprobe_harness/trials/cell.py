"""A place in the grid. A new axis is a field here, and an export column of the same name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, slots=True)
class Cell:
    length: int | None = None  # None with no filler
    depth: float | None = None  # a share of the filler or a token offset, as in the suite
    payload_id: str | None = None
    noise_density: float | None = None  # None with no filler

    @staticmethod
    def of(row: Mapping[str, Any]) -> "Cell":
        return Cell(*map(row.get, AXES))

    @property
    def key(self) -> tuple[Any, ...]:
        """What is hashed of it. It also compares the places of two subclasses."""
        return tuple(getattr(self, axis) for axis in AXES)

    def columns(self) -> dict[str, Any]:
        return dict(zip(AXES, self.key, strict=True))

    def label(self, depth_label: Callable[[float], str]) -> str:
        parts = [
            self.length and f"{length_label(self.length)} tokens",
            self.depth is not None and f"depth {depth_label(self.depth)}",
            self.noise_density and f"noise {self.noise_density * 100:.10g}%",
            self.payload_id and f"payload {self.payload_id}",
        ]
        return ", ".join(str(part) for part in parts if part)


AXES = [axis.name for axis in fields(Cell)]


def length_label(length: int) -> str:
    return f"{length // 1000}k" if length % 1000 == 0 else f"{length:,}"
