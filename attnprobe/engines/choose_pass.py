"""Decides whether a model gives the same answer on the fast path, by its settings and then by trying."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnprobe.attention.intercept import model_name
from attnprobe.engines.cache import PrefixCache
from attnprobe.engines.forward import Forward
from attnprobe.engines.lanes import WAVE_BYTES, WAVE_SLOTS, Lanes
from attnprobe.engines.packed import PackedPass
from attnprobe.engines.recorder import Step
from attnprobe.engines.rope import depends_on_length
from attnprobe.engines.whole import WholePass
from harness.backends.protocol import Request
from harness.errors import first_line
from harness.prompts.prompt import Prompt
from harness.spec.sampling import Sampling

# Of the logits' spread. Rounding stays far below these, and a position or a mask gone wrong far above.
TOLERANCE = {torch.float32: 1e-3}
HALF_PRECISION_TOLERANCE = 0.15


class SlowPathWarning(UserWarning):
    pass


def choose_pass(forward: Forward) -> Lanes:
    whole, pack = WholePass(forward), _trial_pack(forward)
    expected = whole.start(pack[1:], None).logits[0]

    def lane() -> PackedPass:
        return PackedPass(forward, PrefixCache(whole.cache))

    obstacle = _known_obstacle(forward, whole)
    if not obstacle:
        if not _fault(
            forward, expected, lambda: forward.measure_together([lane().first_rows(pack, None)])[0]
        ):
            return Lanes(forward, lane(), _wave_slots(whole.cache))
        # A model that, say, expands its keys after caching them has to write to its cache itself.
        obstacle = _fault(forward, expected, lambda: lane().start(pack, None))
    if not obstacle:
        return Lanes(forward, lane())
    warnings.warn(
        f"{model_name(forward.model)} runs one whole pass a trial, which is slower: {obstacle}.",
        SlowPathWarning,
        stacklevel=2,
    )
    return Lanes(forward, whole)


def _trial_pack(forward: Forward) -> list[Request]:
    """The short question sits behind a long one, so its slots are far from its positions."""
    vocabulary = forward.model.config.get_text_config(decoder=True).vocab_size
    tokens = np.random.default_rng(0).integers(3, min(vocabulary, 2000), 36).astype(np.int32)
    context = tokens[:8]
    return [
        Request("", Prompt([], context, tail, None, {"sink": [(0, 1)]}, ""), 1, Sampling())
        for tail in (tokens[8:32], tokens[32:])
    ]


def _known_obstacle(forward: Forward, whole: WholePass) -> str | None:
    config = forward.model.config.get_text_config(decoder=True)
    if depends_on_length(config):
        return "its rotary positions depend on the prompt's length"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by the cache's length"
    if not PrefixCache.can_replace(whole.cache):
        return "its cache holds a state that cannot be rewound"
    return None


def _wave_slots(cache: Any) -> int:
    states = [states for layer in cache.layers for states in (layer.keys, layer.values)]
    return min(WAVE_SLOTS, WAVE_BYTES // sum(one[:, :, :1].nbytes for one in states if one is not None))


def _fault(forward: Forward, expected: Tensor, attempt: Callable[[], Step]) -> str | None:
    try:
        logits = attempt().logits[1]
    except Exception as error:  # any model's own code may run here
        return f"it cannot run on a shared cache ({first_line(error)})"
    finite = expected.isfinite()
    difference = (logits - expected)[finite].std() / expected[finite].std()
    if difference > TOLERANCE.get(forward.model.dtype, HALF_PRECISION_TOLERANCE):
        return "its logits change when questions share a cache"
    return None
