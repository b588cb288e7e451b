"""The cache of a model with recurrent layers, which can go back only to where a copy of their state was saved."""

from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from attnprobe.engines.passes.cache import FullLayer, holds_nothing

MAX_SNAPSHOTS = 4  # each is as large as the recurrent states and the windows together, whatever the length

# What a FullLayer keeps its keys in. A snapshot leaves these out, since the layer's length says it all.
KEY_STORAGE = {"keys", "values", "is_initialized", "capacity", "_buffers"}


class _FullAndRecurrentLayer(FullLayer, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    """For a layer that runs both side by side."""


BUFFERED = {DynamicLayer: FullLayer, LinearAttentionAndFullAttentionLayer: _FullAndRecurrentLayer}
BOUNDED = (LinearAttentionLayer, DynamicSlidingWindowLayer, LinearAttentionAndSlidingWindowAttentionLayer)


class HybridCache(Cache):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(layers=[*map(_buffered, DynamicCache(config=config).layers)])
        self._snapshots: dict[int, list[dict[str, Any]]] = {}
        self.save(0)

    @staticmethod
    def can_replace(cache: Any) -> bool:
        """A cache or a layer of the model's own making may keep its state anywhere."""
        return type(cache) is DynamicCache and all(
            type(layer) in (*BUFFERED, *BOUNDED) or holds_nothing(layer) for layer in cache.layers
        )

    def reserve(self, slots: int) -> None:
        for layer in self.layers:
            if isinstance(layer, FullLayer):
                layer.capacity = slots

    def save(self, length: int) -> None:
        """`length` is how many tokens it holds now. The earliest snapshot makes room, but not the empty one."""
        if len(self._snapshots) > MAX_SNAPSHOTS:
            del self._snapshots[min(saved for saved in self._snapshots if saved)]
        self._snapshots[length] = deepcopy([*map(_state, self.layers)])

    def rewind(self, limit: int) -> int:
        """Goes back to the last snapshot that is not past `limit`, and returns its length."""
        self._snapshots = {length: states for length, states in self._snapshots.items() if length <= limit}
        length = max(self._snapshots)
        # Recurrent layers write to their state in place, so they are given a copy.
        for layer, state in zip(self.layers, deepcopy(self._snapshots[length]), strict=True):
            vars(layer).update(state)
        return length

    def recurrent_states(self) -> list[list[Tensor]]:
        """One list for each kind that it holds: the convolutions' last inputs, and the scans' states."""
        layers = [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)]
        kinds = [
            [state for layer in layers for state in getattr(layer, kind).values() if state is not None]
            for kind in ("conv_states", "recurrent_states")
        ]
        return [states for states in kinds if states]


def _buffered(layer: Any) -> Any:
    if type(layer) not in BUFFERED:
        return layer
    replacement: Any = BUFFERED[type(layer)]()
    vars(replacement).update(vars(layer))
    return replacement


def _state(layer: Any) -> dict[str, Any]:
    left_out = KEY_STORAGE if isinstance(layer, FullLayer) else ()
    return {name: value for name, value in vars(layer).items() if name not in left_out}
