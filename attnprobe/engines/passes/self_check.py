"""Picks the fastest runner that gives a model's true logits, by its settings and then by trying each.

A runner computes prompts that share a prefix. `PackedRunner` puts their questions in one KV cache, `HybridRunner`
takes them in turn from a saved recurrent state, and `FullPromptRunner` reuses nothing, so it gives the true logits.
"""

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
from attnprobe.engines.passes.forward import InstrumentedModel, PassInput
from attnprobe.engines.passes.kv_cache import HybridCache, PrefixCache
from attnprobe.engines.passes.runners import FullPromptRunner, HybridRunner, PackedRunner
from attnprobe.engines.passes.scheduler import MAX_BATCH_CACHE_BYTES, MAX_BATCH_SLOTS, BatchScheduler
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.errors import first_line
from attnprobe_harness.prompts.prompt import Prompt

# Logits may differ by this share of their spread. Rounding stays far below, and a wrong position or mask far above.
FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.15
CORRUPT_STATE_VALUE = 100.0


class SlowPathWarning(UserWarning):
    """The model cannot reuse a prefix, so each trial computes its whole prompt."""


class _CannotSharePrefix(Exception):
    """Its message says why a model cannot take a faster runner."""


def choose_scheduler(model: InstrumentedModel) -> BatchScheduler:
    """Return a scheduler on the fastest runner that agrees with a plain pass, and warn if none does."""
    reference = FullPromptRunner(model)
    requests = _test_requests(model)
    expected = reference.start(requests[1:], None).logits[0]
    try:
        _require_length_independence(model.text_config)
        if PrefixCache.can_replace(reference.cache):
            return _try_packed(model, reference.cache, requests, expected)
        if HybridCache.can_replace(reference.cache):
            return _try_hybrid(model, requests, expected)
        reason = "its cache holds a state that cannot be rewound"
    except _CannotSharePrefix as error:
        reason = str(error)
    message = f"{model_name(model.model)} runs one whole pass a trial, which is slower: {reason}."
    warnings.warn(message, SlowPathWarning, stacklevel=2)
    return BatchScheduler(model, reference)


def _test_requests(model: InstrumentedModel) -> list[Request]:
    """Return two random prompts with one prefix. In a shared cache, the second's indices differ from its positions."""
    tokens = (
        np.random.default_rng(0).integers(3, min(model.text_config.vocab_size, 2000), 36).astype(np.int32)
    )
    context = tokens[:8]
    return [
        Request(
            "", Prompt([], context, tail, None, {"sink": [(0, 1)]}, ""), max_tokens=1, sampling=Sampling()
        )
        for tail in (tokens[8:32], tokens[32:])
    ]


def _try_packed(
    model: InstrumentedModel, model_cache: Any, requests: list[Request], expected: Tensor
) -> BatchScheduler:
    """Return a scheduler of packed runners, or raise unless the second request's logits equal `expected`.

    Several caches share a forward pass only if the logits are right that way too.
    """

    def new_runner() -> PackedRunner:
        return PackedRunner(model, PrefixCache(like=model_cache))

    with suppress(_CannotSharePrefix), _errors_as_cannot_share():
        (output,) = model.measure_together([new_runner().prepare_start(requests, None)])
        _require_same_logits(model, output.logits[1], expected)
        return BatchScheduler(model, new_runner(), batch_slots=_batch_slots(model_cache))
    # A model that, say, expands its keys after caching them must write to its cache itself, one group at a time.
    with _errors_as_cannot_share():
        _require_same_logits(model, new_runner().start(requests, None).logits[1], expected)
    return BatchScheduler(model, new_runner())


def _try_hybrid(model: InstrumentedModel, requests: list[Request], expected: Tensor) -> BatchScheduler:
    """Return a scheduler of a hybrid runner, or raise unless the second request's logits equal `expected`."""
    with _errors_as_cannot_share():
        _require_state_is_read(model, requests[0].prompt)
        runner = HybridRunner(model)
        runner.start(requests[:1], None)
        _require_same_logits(model, runner.start(requests[1:], None).logits[0], expected)
    return BatchScheduler(model, HybridRunner(model))


def _require_length_independence(config: Any) -> None:
    """Refuse settings under which a token's states depend on the length, which a short test would not show."""
    if depends_on_length(rope_settings(config)):
        raise _CannotSharePrefix("its rotary positions depend on the prompt's length")
    if getattr(config, "attn_temperature_tuning", False):
        raise _CannotSharePrefix("it scales attention by the cache's length")


def _require_state_is_read(model: InstrumentedModel, prompt: Prompt) -> None:
    """Refuse recurrent layers that start from nothing when they are given several tokens.

    A short context leaves so little in the state that half precision could hide its loss. So each kind of state
    is corrupted in turn, and that must change the logits.
    """
    cache = HybridCache(model.model.config)
    length = len(prompt.context)
    model.prefill(prompt.context.tolist(), start=0, cache=cache)
    cache.save_snapshot(length)
    rows = PassInput(
        prompt.tail[:2].tolist(), range(length, length + 2), cache, SpanTable(prompt.spans), measured_rows=2
    )
    intact = model.measure(rows)[0].logits[0]
    for kind in range(len(cache.recurrent_states())):
        cache.rewind(length)
        for state in cache.recurrent_states()[kind]:
            state.fill_(CORRUPT_STATE_VALUE)
        if not _logits_differ(model, model.measure(rows)[0].logits[0], intact):
            raise _CannotSharePrefix(
                "its recurrent layers ignore their state when they are given several tokens"
            )


def _batch_slots(cache: Any) -> int:
    """Return how many cached tokens a decode batch may hold, given the size of one in the model's own cache."""
    tensors = [
        states for layer in cache.layers for states in (layer.keys, layer.values) if states is not None
    ]
    bytes_per_slot = sum(states[:, :, :1].nbytes for states in tensors)
    return min(MAX_BATCH_SLOTS, MAX_BATCH_CACHE_BYTES // bytes_per_slot)


@contextmanager
def _errors_as_cannot_share() -> Iterator[None]:
    try:
        yield
    except _CannotSharePrefix:
        raise
    except Exception as error:  # Any model's own code may run here.
        raise _CannotSharePrefix(f"it cannot run on a shared cache ({first_line(error)})") from None


def _require_same_logits(model: InstrumentedModel, logits: Tensor, expected: Tensor) -> None:
    if _logits_differ(model, logits, expected):
        raise _CannotSharePrefix("its logits change when questions share a cache")


def _logits_differ(model: InstrumentedModel, logits: Tensor, expected: Tensor) -> bool:
    """Say whether the logits differ by more than rounding in the model's dtype could explain."""
    finite = expected.isfinite()
    if not logits[finite].isfinite().all():
        return True
    difference = (logits - expected)[finite].std() / expected[finite].std()
    tolerance = FLOAT32_TOLERANCE if model.model.dtype == torch.float32 else HALF_PRECISION_TOLERANCE
    return bool(difference > tolerance)
