"""Keys that some rows read as if they stood at other positions."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class KeyMove:
    keys: slice  # of the layer's keys
    moved: Tensor  # float32 [batch, key heads, those keys, dim]: what is read in their place
    readers: Tensor  # bool [heads, queries]; heads may be 1
    first_row: int = 0  # no earlier query is a reader
