"""Keeps a model's weights loaded from one call to the next. It imports no torch, so API-only runs can use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class _ModelCache:
    """Holds at most one loaded model."""

    key: str | None = None
    reserved_tokens: int = 0  # The model was placed so as to leave memory for a context of this length.
    model: Any = None


_active_cache: ContextVar[_ModelCache | None] = ContextVar("model_cache", default=None)


@contextmanager
def keep_loaded() -> Iterator[None]:
    """Load a transformers model's weights only once for all the calls within the block.

    One model is kept at a time. Loading another lets go of it, and so does the end of the block.

    Returns:
        A context manager. Nested blocks share the outermost block's model.

    Example:
        >>> with attnprobe.keep_loaded():
        ...     attnprobe.run("suite.yaml", "HuggingFaceTB/SmolLM2-135M-Instruct", out="runs/smol")
        ...     attnprobe.explain("runs/smol")
    """
    token = _active_cache.set(_active_cache.get() or _ModelCache())
    try:
        yield
    finally:
        _active_cache.reset(token)


def load_or_reuse(key: str, reserved_tokens: int, load: Callable[[], Any]) -> Any:
    """Return the kept model if it has this key and leaves room to cache `reserved_tokens`, or else call `load`."""
    cache = _active_cache.get()
    if cache is None:
        return load()
    if cache.key != key or cache.reserved_tokens < reserved_tokens:
        evict_kept_model()  # Its memory must be free before the next model is loaded.
        cache.model = load()
        cache.key = key
        cache.reserved_tokens = reserved_tokens
    return cache.model


def evict_kept_model() -> None:
    """Let go of the model that `keep_loaded` holds, if there is one."""
    if cache := _active_cache.get():
        cache.key = None
        cache.model = None
