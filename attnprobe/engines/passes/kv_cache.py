"""KV caches that can be rewound to a shared prefix, so that no cache is ever copied for a question.

`PrefixCache` is for models that only attend. `HybridCache` is for models that also have recurrent layers.
A slot is a token's index in the cache. Sequences are *packed* when several share the slots after one prefix.
"""

from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

# A cache can be rewound this many tokens further than planned, because the prompts of different rules leave the
# shared filler a few tokens apart. A sliding layer keeps so many keys beyond its window.
REWIND_SLACK = 256
MAX_SNAPSHOTS = 4  # Each is as large as the recurrent states and the windows together, whatever the length.


class FullLayer(DynamicLayer):  # type: ignore[misc]
    """A full-attention layer that writes into one buffer, where transformers' own concatenates at every step."""

    def __init__(self) -> None:
        super().__init__()
        self.length = 0
        self.capacity = 0  # The next buffer that is allocated gets at least this many slots.
        self.copy_on_write = False  # It is set while the buffers belong to another cache.
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Append the new keys and values, and return all that the layer holds."""
        start = self.length
        stop = start + keys.shape[2]
        if self.copy_on_write or not self._buffers or self._buffers[0].shape[2] < stop:
            self._reallocate(keys, values, slots=max(self.capacity, stop))
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new
        self.length = stop
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def _reallocate(self, keys: Tensor, values: Tensor, slots: int) -> None:
        """Move what the layer holds into new buffers, which are shaped like `keys` and `values`."""
        buffers = [like.new_empty(*like.shape[:2], slots, like.shape[3]) for like in (keys, values)]
        for buffer, old in zip(buffers, self._buffers, strict=False):
            buffer[:, :, : self.length] = old[:, :, : self.length]
        self._buffers = buffers
        self.is_initialized = True
        self.copy_on_write = False


class SlidingLayer(DynamicLayer):  # type: ignore[misc]
    """A sliding-window layer. It also keeps one earlier window, the bookmark, so that it can be rewound to there."""

    is_sliding = True

    def __init__(self, window: int) -> None:
        super().__init__()
        self.sliding_window = window
        self.length = 0
        self.packed = False  # Packed sequences interleave their slots, so none may be dropped while they run.
        self._states: list[Tensor] = []  # These are the window's keys and values, or nothing at first.
        self._bookmark: tuple[int, list[Tensor]] = (0, [])  # It is an earlier `length` with its `_states`.

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Append the new keys and values, and return them after those that the layer still held."""
        states = [keys, values]
        if self._states:
            states = [torch.cat(pair, dim=2) for pair in zip(self._states, states, strict=True)]
        self.length += keys.shape[2]
        self.keys, self.values = self._states = states
        self.is_initialized = True
        keep = self.sliding_window + REWIND_SLACK
        if not self.packed and states[0].shape[2] > keep:
            # A slice would keep the whole chunk alive.
            self.keys, self.values = self._states = [tensor[:, :, -keep:].clone() for tensor in states]
        return states[0], states[1]

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Return how many keys the next pass will see, and the slot of the first."""
        stored = self._states[0].shape[2] if self._states else 0
        return stored + query_length, self.length - stored

    def bookmark(self) -> None:
        self._bookmark = (self.length, self._states)

    def states_at(self, length: int) -> list[Tensor] | None:
        """Return the keys and values that are needed to go on from `length`, or None if they were dropped."""
        if length == 0:
            return []
        first_needed = max(length - self.sliding_window + 1, 0)
        for end, states in (self._bookmark, (self.length, self._states)):
            first = end - states[0].shape[2] if states else 0
            if end >= length and first <= first_needed:
                return [tensor[:, :, : length - first] for tensor in states]
        return None

    def rewind(self, length: int) -> None:
        self._states = self.states_at(length) or []
        self.length = length
        if self._bookmark[0] > length:  # Its later keys belong to another prompt.
            self.bookmark()


class _PassthroughLayer(DynamicLayer):  # type: ignore[misc]
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def passthrough_cache(like: Cache) -> Cache:
    """Return a cache with the layers of `like` that stores nothing.

    Given no cache, a model would make its own, with a copy to the device in each layer.
    """
    layers = [_PassthroughLayer() for _ in like.layers]
    for layer, is_sliding in zip(layers, like.is_sliding, strict=True):
        layer.is_sliding = is_sliding
    return Cache(layers=layers)


def last_cached_layer(cache: Cache) -> int | None:
    """Return the index of the last layer that writes to the cache, or None if that layer is recurrent."""
    last = max(index for index, layer in enumerate(cache.layers) if not _is_placeholder(layer))
    return None if isinstance(cache.layers[last], LinearAttentionLayer) else last


def _is_placeholder(layer: Any) -> bool:
    """Say whether this cache layer holds nothing, because its layer reuses earlier keys or does not attend."""
    # Early transformers 5 has no such class.
    return isinstance(layer, getattr(cache_utils, "DummyLayer", ()))


def _empty_rewindable_layer(like: Any) -> Any:
    if _is_placeholder(like):
        return like
    return SlidingLayer(like.sliding_window) if like.is_sliding else FullLayer()


class PrefixCache(Cache):  # type: ignore[misc]
    """A cache of full and sliding layers that can be cut back to any prefix whose keys it still holds."""

    def __init__(self, like: Cache, layers: list[DynamicLayer] | None = None) -> None:
        """Make an empty cache with the kinds of layer and the windows of `like`, unless `layers` are given."""
        layers = layers or [_empty_rewindable_layer(layer) for layer in like.layers]
        super().__init__(layers=layers)
        self._full = [layer for layer in layers if isinstance(layer, FullLayer)]
        self._sliding = [layer for layer in layers if isinstance(layer, SlidingLayer)]

    @staticmethod
    def can_replace(cache: Any) -> bool:
        """Say whether a model's own cache holds only keys and values. A recurrent state cannot be cut back."""
        return type(cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) or _is_placeholder(layer)
            for layer in cache.layers
        )

    @property
    def has_windows(self) -> bool:
        return bool(self._sliding)

    def fork(self) -> "PrefixCache":
        """Return a cache with the same contents, which it copies only when it is first written to."""
        forked = PrefixCache(self, [copy(layer) for layer in self.layers])
        for layer in forked._full:
            layer.copy_on_write = True
        return forked

    def reserve(self, slots: int) -> None:
        """Have the next buffers that are allocated hold this many slots."""
        for layer in self._full:
            layer.capacity = slots

    def set_packed(self, packed: bool) -> None:
        """Tell the sliding layers whether sequences are being packed into the cache, so that they drop no slot."""
        for layer in self._sliding:
            layer.packed = packed

    def bookmark(self) -> None:
        """Keep the sliding layers' windows as they are now, so that the cache can be rewound to here."""
        for layer in self._sliding:
            layer.bookmark()

    def can_rewind(self, length: int) -> bool:
        """Say whether every sliding layer still has the keys that are needed to go on from `length`."""
        return all(layer.states_at(length) is not None for layer in self._sliding)

    def rewind(self, length: int) -> None:
        """Forget every slot from `length` on."""
        assert self.can_rewind(length)
        for sliding in self._sliding:
            sliding.rewind(length)
        for full in self._full:
            full.length = length


class _FullAndRecurrentLayer(FullLayer, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    """The cache of a layer that runs full attention and a recurrence side by side."""


# These layers of transformers grow with the context, and are replaced with layers that write into one buffer.
BUFFERED_LAYERS = {DynamicLayer: FullLayer, LinearAttentionAndFullAttentionLayer: _FullAndRecurrentLayer}
# These have a bounded size, so a snapshot can copy them whole.
BOUNDED_LAYERS = (
    LinearAttentionLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)
# A `FullLayer` keeps its keys in these attributes. A snapshot leaves them out, since the length is enough.
KEY_STORAGE = {"keys", "values", "is_initialized", "capacity", "_buffers"}


class HybridCache(Cache):  # type: ignore[misc]
    """The cache of a model with recurrent layers. It can go back only to where a snapshot was saved."""

    def __init__(self, config: Any) -> None:
        super().__init__(layers=[_with_buffer(layer) for layer in DynamicCache(config=config).layers])
        self._snapshots: dict[int, list[dict[str, Any]]] = {}  # By length, each layer's attributes.
        self.save_snapshot(0)

    @staticmethod
    def can_replace(cache: Any) -> bool:
        """Say whether a model's own cache is of known classes. Any other may keep its state anywhere."""
        return type(cache) is DynamicCache and all(
            type(layer) in (*BUFFERED_LAYERS, *BOUNDED_LAYERS) or _is_placeholder(layer)
            for layer in cache.layers
        )

    def reserve(self, slots: int) -> None:
        """Have the next buffers that are allocated hold this many slots."""
        for layer in self.layers:
            if isinstance(layer, FullLayer):
                layer.capacity = slots

    def save_snapshot(self, length: int) -> None:
        """Save the present state, which holds `length` tokens. Past the limit, drop the earliest non-empty one."""
        if len(self._snapshots) > MAX_SNAPSHOTS:
            del self._snapshots[min(saved for saved in self._snapshots if saved)]
        self._snapshots[length] = deepcopy([_snapshot_attributes(layer) for layer in self.layers])

    def rewind(self, limit: int) -> int:
        """Go back to the last snapshot that is not past `limit`, and return its length."""
        self._snapshots = {length: states for length, states in self._snapshots.items() if length <= limit}
        length = max(self._snapshots)
        # Recurrent layers write to their state in place, so they are given a copy.
        for layer, attributes in zip(self.layers, deepcopy(self._snapshots[length]), strict=True):
            vars(layer).update(attributes)
        return length

    def recurrent_states(self) -> list[list[Tensor]]:
        """Return the recurrent layers' tensors, in a list for each kind: convolution states and scan states."""
        layers = [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)]
        by_kind = []
        for kind in ("conv_states", "recurrent_states"):
            states = [
                state for layer in layers for state in getattr(layer, kind).values() if state is not None
            ]
            if states:
                by_kind.append(states)
        return by_kind


def _with_buffer(layer: Any) -> Any:
    """Return the buffered equivalent of a layer that grows with the context, and any other layer as it is."""
    if type(layer) not in BUFFERED_LAYERS:
        return layer
    replacement: Any = BUFFERED_LAYERS[type(layer)]()
    vars(replacement).update(vars(layer))
    return replacement


def _snapshot_attributes(layer: Any) -> dict[str, Any]:
    left_out = KEY_STORAGE if isinstance(layer, FullLayer) else ()
    return {name: value for name, value in vars(layer).items() if name not in left_out}
