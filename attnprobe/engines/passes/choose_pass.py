"""Decides whether a model gives the same answer on the fast path, by its settings and then by trying."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnprobe.attention.intercept import model_name
from attnprobe.attention.rope import depends_on_length, rope_settings
from attnprobe.attention.spans import SpanTable
from attnprobe.engines.passes.cache import PrefixCache
from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.hybrid import HybridPass
from attnprobe.engines.passes.hybrid_cache import HybridCache
from attnprobe.engines.passes.lanes import WAVE_BYTES, WAVE_SLOTS, Lanes
from attnprobe.engines.passes.packed import PackedPass
from attnprobe.engines.passes.recorder import Rows
from attnprobe.engines.passes.whole import WholePass
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.errors import first_line
from attnprobe_harness.prompts.prompt import Prompt

# Of the logits' spread. Rounding stays far below these, and a position or a mask gone wrong far above.
TOLERANCE = {torch.float32: 1e-3}
HALF_PRECISION_TOLERANCE = 0.15
WRECKED_STATE = 100.0


class SlowPathWarning(UserWarning):
    pass


class _Unfit(Exception):
    """Says why a model cannot take a faster path."""


def choose_pass(forward: Forward) -> Lanes:
    whole, pack = WholePass(forward), _trial_pack(forward)
    expected = whole.start(pack[1:], None).logits[0]
    try:
        _require_fit_settings(forward)
        if PrefixCache.can_replace(whole.cache):
            return _packed(forward, whole.cache, pack, expected)
        if HybridCache.can_replace(whole.cache):
            return _hybrid(forward, pack, expected)
        obstacle = "its cache holds a state that cannot be rewound"
    except _Unfit as unfit:
        obstacle = str(unfit)
    message = f"{model_name(forward.model)} runs one whole pass a trial, which is slower: {obstacle}."
    warnings.warn(message, SlowPathWarning, stacklevel=2)
    return Lanes(forward, whole)


def _packed(forward: Forward, like: Any, pack: list[Request], expected: Tensor) -> Lanes:
    def lane() -> PackedPass:
        return PackedPass(forward, PrefixCache(like))

    with suppress(_Unfit), _trying():
        (step,) = forward.measure_together([lane().first_rows(pack, None)])
        _require_same(forward, step.logits[1], expected)
        return Lanes(forward, lane(), _wave_slots(like))
    # A model that, say, expands its keys after caching them has to write to its cache itself.
    with _trying():
        _require_same(forward, lane().start(pack, None).logits[1], expected)
    return Lanes(forward, lane())


def _hybrid(forward: Forward, pack: list[Request], expected: Tensor) -> Lanes:
    with _trying():
        _require_state_is_read(forward, pack[0].prompt)
        lane = HybridPass(forward)
        lane.start(pack[:1], None)
        _require_same(forward, lane.start(pack[1:], None).logits[0], expected)
    return Lanes(forward, HybridPass(forward))


def _trial_pack(forward: Forward) -> list[Request]:
    """The short question sits behind a long one, so its slots are far from its positions."""
    vocabulary = forward.model.config.get_text_config(decoder=True).vocab_size
    tokens = np.random.default_rng(0).integers(3, min(vocabulary, 2000), 36).astype(np.int32)
    context = tokens[:8]
    return [
        Request("", Prompt([], context, tail, None, {"sink": [(0, 1)]}, ""), 1, Sampling())
        for tail in (tokens[8:32], tokens[32:])
    ]


def _require_fit_settings(forward: Forward) -> None:
    config = forward.model.config.get_text_config(decoder=True)
    if depends_on_length(rope_settings(config)):
        raise _Unfit("its rotary positions depend on the prompt's length")
    if getattr(config, "attn_temperature_tuning", False):
        raise _Unfit("it scales attention by the cache's length")


def _require_state_is_read(forward: Forward, prompt: Prompt) -> None:
    """Some recurrent layers start from nothing when they are given several tokens.

    A short context leaves so little in the state that half precision could hide its loss. A wrecked state shows.
    """
    cache, length = HybridCache(forward.model.config), len(prompt.context)
    forward.feed(prompt.context.tolist(), 0, cache)
    cache.save(length)
    rows = Rows(prompt.tail[:2].tolist(), range(length, length + 2), cache, SpanTable(prompt.spans), 2)
    intact = forward.measure(rows)[0].logits[0]
    for kind in range(len(cache.recurrent_states())):
        cache.rewind(length)
        for state in cache.recurrent_states()[kind]:
            state.fill_(WRECKED_STATE)
        if not _differ(forward, forward.measure(rows)[0].logits[0], intact):
            raise _Unfit("its recurrent layers ignore their state when they are given several tokens")


def _wave_slots(cache: Any) -> int:
    states = [states for layer in cache.layers for states in (layer.keys, layer.values)]
    return min(WAVE_SLOTS, WAVE_BYTES // sum(one[:, :, :1].nbytes for one in states if one is not None))


@contextmanager
def _trying() -> Iterator[None]:
    try:
        yield
    except _Unfit:
        raise
    except Exception as error:  # any model's own code may run here
        raise _Unfit(f"it cannot run on a shared cache ({first_line(error)})") from None


def _require_same(forward: Forward, logits: Tensor, expected: Tensor) -> None:
    if _differ(forward, logits, expected):
        raise _Unfit("its logits change when questions share a cache")


def _differ(forward: Forward, logits: Tensor, expected: Tensor) -> bool:
    finite = expected.isfinite()
    if not logits[finite].isfinite().all():
        return True
    difference = (logits - expected)[finite].std() / expected[finite].std()
    return bool(difference > TOLERANCE.get(forward.model.dtype, HALF_PRECISION_TOLERANCE))
