"""Decides whether a model gives the same answer on the fast path, by its settings and then by trying."""

from __future__ import annotations

import warnings

import numpy as np
import torch

from attnprobe.attention.intercept import model_name
from attnprobe.engines.cache import PrefixCache
from attnprobe.engines.forward import Forward
from attnprobe.engines.packed import PackedPass
from attnprobe.engines.rope import depends_on_length
from attnprobe.engines.whole import WholePass
from harness.backends.protocol import Request
from harness.errors import first_line
from harness.prompts.prompt import Prompt
from harness.spec.sampling import Sampling

# Of the logits' spread. Rounding stays far below these, and a position or a mask gone wrong far above.
TOLERANCE = {torch.float32: 1e-3}
HALF_PRECISION_TOLERANCE = 0.15

Passes = PackedPass | WholePass


class SlowPathWarning(UserWarning):
    pass


def choose_pass(forward: Forward) -> Passes:
    whole = WholePass(forward)
    obstacle = _obstacle(forward, whole)
    if obstacle is None:
        return PackedPass(forward, PrefixCache(whole.cache))
    warnings.warn(
        f"{model_name(forward.model)} runs one whole pass a trial, which is slower: {obstacle}.",
        SlowPathWarning,
        stacklevel=2,
    )
    return whole


def _obstacle(forward: Forward, whole: WholePass) -> str | None:
    config = forward.model.config.get_text_config(decoder=True)
    tokens = np.random.default_rng(0).integers(3, min(config.vocab_size, 2000), 36).astype(np.int32)
    # The short question sits behind a long one, so its slots are far from its positions.
    context = tokens[:8]
    requests = [
        Request("", Prompt([], context, tail, None, {"sink": [(0, 1)]}, ""), 1, Sampling())
        for tail in (tokens[8:32], tokens[32:])
    ]
    expected = whole.start(requests[1:], None).logits[0]
    if depends_on_length(config):
        return "its rotary positions depend on the prompt's length"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by the cache's length"
    if not PrefixCache.can_replace(whole.cache):
        return "its cache holds a state that cannot be rewound"
    try:
        packed = PackedPass(forward, PrefixCache(whole.cache)).start(requests, None).logits[1]
    except Exception as error:  # any model's own code may run here
        return f"it cannot run on a shared cache ({first_line(error)})"
    finite = expected.isfinite()
    difference = (packed - expected)[finite].std() / expected[finite].std()
    if difference > TOLERANCE.get(forward.model.dtype, HALF_PRECISION_TOLERANCE):
        return "its logits change when questions share a cache"
    return None
