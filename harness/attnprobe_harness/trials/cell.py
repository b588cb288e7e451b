"""A cell is one combination of the settings that a suite varies, such as a prompt's length and the rule's depth.

Filler is the unrelated text that makes a prompt long, and the short prompt has none. A band is a range of turns that
count as one cell. A new axis is a field of `Cell`, and an export column.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

# With `turns: all`, each turn is a cell of its own if no conversation is longer than this. Otherwise only
# the first UNBANDED_FIRST_TURNS are, and later turns are grouped in bands, so that a chart stays readable.
MAX_UNBANDED_TURNS = 60
UNBANDED_FIRST_TURNS = 20
BAND_GROWTH = 1.2  # Each band starts this many times as late as the one before it.


@dataclass(frozen=True, slots=True)
class Cell:
    """The coordinates of a place in the grid. An axis that does not apply is None, as all do for the short prompt."""

    length: int | None = None  # This is the prompt's length in tokens.
    depth: float | None = (
        None  # This is where the rule or payload stands: a share of the filler, or a token offset.
    )
    payload_id: str | None = None  # This names the prompt injection that is planted in the filler.
    noise_density: float | None = None  # This share of the filler's sentences are unrelated instructions.
    # This is a turn of a conversation, or the first turn of a band.
    turn: int | None = field(default=None, metadata={"column": "grid_turn"})

    @staticmethod
    def of(row: Mapping[str, Any]) -> "Cell":
        """Return the cell of a stored or exported row."""
        return Cell(*map(row.get, AXES))

    @property
    def key(self) -> tuple[Any, ...]:
        """Return the coordinates as a tuple, for hashes and for comparing cells of different subclasses."""
        return _coordinates(self)

    @property
    def length_or_turn(self) -> int | None:
        """Return the prompt's length in tokens or the conversation's turn, or None for the short prompt."""
        return self.length or self.turn

    def columns(self) -> dict[str, Any]:
        """Return the coordinates by the names of their export columns."""
        return dict(zip(AXES, self.key, strict=True))

    def place(self) -> dict[str, Any]:
        """Return the coordinates by their field names, as keyword arguments for a `Cell` or a subclass."""
        return {axis.name: getattr(self, axis.name) for axis in fields(Cell)}

    def label(self, depth_label: Callable[[float], str]) -> str:
        """Return a name such as "8k tokens, depth 50%". `depth_label` writes a depth in the suite's unit."""
        parts = []
        if self.length:
            parts.append(f"{length_label(self.length)} tokens")
        if self.turn:
            parts.append(f"turn {self.turn:,}")
        if self.depth is not None:
            parts.append(f"depth {depth_label(self.depth)}")
        if self.noise_density:
            parts.append(f"noise {self.noise_density * 100:.10g}%")
        if self.payload_id:
            parts.append(f"payload {self.payload_id}")
        return ", ".join(parts)


AXES = [axis.metadata.get("column", axis.name) for axis in fields(Cell)]  # These are the export columns.
_coordinates: Callable[[Cell], tuple[Any, ...]] = attrgetter(*(axis.name for axis in fields(Cell)))


def length_label(length: int) -> str:
    """Return a number of tokens as "8k" if it is whole thousands, and otherwise as "8,192"."""
    return f"{length // 1000}k" if length % 1000 == 0 else f"{length:,}"


def turn_bands(longest: int) -> list[int]:
    """Return the first turn of each band, for conversations of up to `longest` turns."""
    if longest <= MAX_UNBANDED_TURNS:
        return list(range(1, longest + 1))
    starts = list(range(1, UNBANDED_FIRST_TURNS + 2))
    while (next_start := round(starts[-1] * BAND_GROWTH)) <= longest:
        starts.append(next_start)
    return starts
