"""A key-value cache that can be rewound to a shared prefix, and is never copied per question."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

# A sliding layer keeps this many keys beyond its window, because the prompts of different rules leave the
# shared filler a few tokens apart.
REWIND_SLACK = 256


class FullLayer(DynamicLayer):  # type: ignore[misc]
    """Writes into one buffer, where transformers' own layer concatenates at every step."""

    def __init__(self) -> None:
        super().__init__()
        self.length = 0
        self.capacity = 0
        self.borrowed = False  # another cache's buffers are copied before they are written to
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, stop = self.length, self.length + keys.shape[2]
        if self.borrowed or not self._buffers or self._buffers[0].shape[2] < stop:
            grown = [
                new.new_empty(*new.shape[:2], max(self.capacity, stop), new.shape[3])
                for new in (keys, values)
            ]
            for buffer, old in zip(grown, self._buffers, strict=False):
                buffer[:, :, :start] = old[:, :, :start]
            self._buffers, self.is_initialized, self.borrowed = grown, True, False
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new
        self.length = stop
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length


class SlidingLayer(DynamicLayer):  # type: ignore[misc]
    """Holds the window's keys, and a bookmark of them at the place that the next prompt forks from."""

    is_sliding = True

    def __init__(self, window: int) -> None:
        super().__init__()
        self.sliding_window = window
        self.length = 0
        self.branching = False  # branches interleave their slots, so no slot may be dropped while they run
        self._held: list[Tensor] = []
        self._bookmark: tuple[int, list[Tensor]] = (0, [])

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        held = [keys, values]
        if self._held:
            held = [torch.cat(pair, dim=2) for pair in zip(self._held, held, strict=True)]
        self.length += keys.shape[2]
        self.keys, self.values = self._held = held
        self.is_initialized = True
        keep = self.sliding_window + REWIND_SLACK
        if not self.branching and held[0].shape[2] > keep:
            # A slice would keep the whole chunk alive.
            self.keys, self.values = self._held = [states[:, :, -keep:].clone() for states in held]
        return held[0], held[1]

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        held = self._held[0].shape[2] if self._held else 0
        return held + query_length, self.length - held

    def bookmark(self) -> None:
        self._bookmark = (self.length, self._held)

    def held_at(self, length: int) -> list[Tensor] | None:
        """The keys and values that go on from `length`, or None if they are gone."""
        if length == 0:
            return []
        for end, held in (self._bookmark, (self.length, self._held)):
            first = end - held[0].shape[2] if held else 0
            if end >= length and first <= max(length - self.sliding_window + 1, 0):
                return [states[:, :, : length - first] for states in held]
        return None

    def rewind(self, length: int) -> None:
        self._held, self.length = self.held_at(length) or [], length
        if self._bookmark[0] > length:  # its later keys belong to another prompt
            self.bookmark()


class _EmptyLayer(DynamicLayer):  # type: ignore[misc]
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def holds_nothing(layer: Any) -> bool:
    """Such a layer reads an earlier one's keys, or does not attend. Early transformers 5 has no class for it."""
    return isinstance(layer, getattr(cache_utils, "DummyLayer", ()))


def filled_at(cache: Cache) -> int | None:
    """The layer by whose attention all of the cache has been written, unless a recurrent state comes last."""
    last = max(index for index, layer in enumerate(cache.layers) if not holds_nothing(layer))
    return None if isinstance(cache.layers[last], cache_utils.LinearAttentionLayer) else last


def keeping_nothing(like: Cache) -> Cache:
    """Given no cache, a model would make one, with a copy to the device in each layer."""
    layers = [_EmptyLayer() for _ in like.layers]
    for layer, is_sliding in zip(layers, like.is_sliding, strict=True):
        layer.is_sliding = is_sliding
    return Cache(layers=layers)


def _empty_like(layer: Any) -> Any:
    if holds_nothing(layer):
        return layer
    return SlidingLayer(layer.sliding_window) if layer.is_sliding else FullLayer()


class PrefixCache(Cache):  # type: ignore[misc]
    def __init__(self, like: Cache, layers: list[DynamicLayer] | None = None) -> None:
        """It is empty unless `layers` are given, and has the kinds of layer and the windows of `like`."""
        layers = layers or [*map(_empty_like, like.layers)]
        super().__init__(layers=layers)
        self._full = [layer for layer in layers if isinstance(layer, FullLayer)]
        self._sliding = [layer for layer in layers if isinstance(layer, SlidingLayer)]

    @staticmethod
    def can_replace(cache: Any) -> bool:
        """A recurrent or compressed state cannot be rewound."""
        return type(cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) or holds_nothing(layer)
            for layer in cache.layers
        )

    @property
    def has_windows(self) -> bool:
        return bool(self._sliding)

    def forked(self) -> "PrefixCache":
        fork = PrefixCache(self, [copy.copy(layer) for layer in self.layers])
        for layer in fork._full:
            layer.borrowed = True
        return fork

    def reserve(self, slots: int) -> None:
        for layer in self._full:
            layer.capacity = slots

    def set_branching(self, branching: bool) -> None:
        for layer in self._sliding:
            layer.branching = branching

    def bookmark(self) -> None:
        for layer in self._sliding:
            layer.bookmark()

    def can_rewind(self, length: int) -> bool:
        """Not where a window has moved past the keys that `length` needs."""
        return all(layer.held_at(length) is not None for layer in self._sliding)

    def rewind(self, length: int) -> None:
        assert self.can_rewind(length)
        for sliding in self._sliding:
            sliding.rewind(length)
        for layer in self._full:
            layer.length = length
