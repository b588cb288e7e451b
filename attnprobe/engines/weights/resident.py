"""Keeps a model's weights loaded from one call to the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class _Held:
    key: str
    room: int  # the tokens of context that there is room for beside it
    model: Any


_held: ContextVar[list[_Held] | None] = ContextVar("held", default=None)


@contextmanager
def keep_loaded() -> Iterator[None]:
    """Within this block, `run`, `probe` and `explain` on the same transformers model load its weights once.

    One model is kept at a time: loading another lets go of it, and so does the end of the block.
    """
    outer = _held.get()
    token = _held.set([] if outer is None else outer)
    try:
        yield
    finally:
        _held.reset(token)


def resident(key: str, room: int, load: Callable[[], Any]) -> Any:
    if (held := _held.get()) is None:
        return load()
    if not held or held[0].key != key or held[0].room < room:
        held.clear()
        held.append(_Held(key, room, load()))
    return held[0].model


def evict() -> None:
    if held := _held.get():
        held.clear()
