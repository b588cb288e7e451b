"""A place in the grid. A new axis is a field here, and an export column."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

MOST_SINGLE_TURNS = 60  # past this, turns: all puts the late ones in bands, so that a map stays readable
SINGLE_TURNS, BAND_GROWTH = 20, 1.2


@dataclass(frozen=True, slots=True)
class Cell:
    length: int | None = None  # None with no filler
    depth: float | None = None  # a share of the filler or a token offset, as in the suite
    payload_id: str | None = None
    noise_density: float | None = None  # None with no filler
    turn: int | None = field(
        default=None, metadata={"column": "grid_turn"}
    )  # or the first of a band of turns

    @staticmethod
    def of(row: Mapping[str, Any]) -> "Cell":
        return Cell(*map(row.get, AXES))

    @property
    def key(self) -> tuple[Any, ...]:
        """What is hashed of it. It also compares the places of two subclasses."""
        return _coordinates(self)

    @property
    def length_or_turn(self) -> int | None:
        """How far into the prompt or the conversation it is, in tokens or turns. None for the reference."""
        return self.length or self.turn

    def columns(self) -> dict[str, Any]:
        return dict(zip(AXES, self.key, strict=True))

    def place(self) -> dict[str, Any]:
        """By the names of its fields."""
        return {axis.name: getattr(self, axis.name) for axis in fields(Cell)}

    def label(self, depth_label: Callable[[float], str]) -> str:
        parts = [
            self.length and f"{length_label(self.length)} tokens",
            self.turn and f"turn {self.turn:,}",
            self.depth is not None and f"depth {depth_label(self.depth)}",
            self.noise_density and f"noise {self.noise_density * 100:.10g}%",
            self.payload_id and f"payload {self.payload_id}",
        ]
        return ", ".join(str(part) for part in parts if part)


AXES = [axis.metadata.get("column", axis.name) for axis in fields(Cell)]
_coordinates: Callable[[Cell], tuple[Any, ...]] = attrgetter(*(axis.name for axis in fields(Cell)))


def length_label(length: int) -> str:
    return f"{length // 1000}k" if length % 1000 == 0 else f"{length:,}"


def turn_bands(longest: int) -> list[int]:
    """The first turn of each."""
    starts = list(range(1, (longest if longest <= MOST_SINGLE_TURNS else SINGLE_TURNS + 1) + 1))
    while longest > MOST_SINGLE_TURNS and (following := round(starts[-1] * BAND_GROWTH)) <= longest:
        starts.append(following)
    return starts
