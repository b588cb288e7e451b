"""Decides whether a model gives the same answer on the fast path, by its settings and then by trying."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attnprobe.attention.intercept import model_name
from attnprobe.engines.cache import PrefixCache
from attnprobe.engines.forward import Forward
from attnprobe.engines.lanes import WAVE_BYTES, WAVE_SLOTS, Lanes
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


class SlowPathWarning(UserWarning):
    pass


def choose_pass(forward: Forward) -> Lanes:
    whole, pack = WholePass(forward), _trial_pack(forward)
    expected = whole.start(pack[1:], None).logits[0]
    obstacle = _known_obstacle(forward, whole) or _fault(
        forward, expected, lambda: PackedPass(forward, PrefixCache(whole.cache)).start(pack, None).logits[1]
    )
    if obstacle:
        warnings.warn(
            f"{model_name(forward.model)} runs one whole pass a trial, which is slower: {obstacle}.",
            SlowPathWarning,
            stacklevel=2,
        )
        return Lanes(forward, whole)
    return Lanes(forward, PackedPass(forward, PrefixCache(whole.cache)), _wave_slots(forward, whole, pack))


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


def _wave_slots(forward: Forward, whole: WholePass, pack: list[Request]) -> int:
    """0 for a model that, say, expands its keys after caching them. `whole` has run the short question."""

    def together() -> Tensor:
        lane = PackedPass(forward, PrefixCache(whole.cache))
        lane.start(pack[1:], None)
        (fork := lane.forked()).start(pack[1:], None)
        return forward.measure_together([lane.next_rows([0], [3]), fork.next_rows([0], [4])])[1].logits[0]

    if _fault(forward, whole.advance([0], [4]).logits[0], together):
        return 0
    states = [states for layer in whole.cache.layers for states in (layer.keys, layer.values)]
    return min(WAVE_SLOTS, WAVE_BYTES // sum(one[:, :, :1].nbytes for one in states if one is not None))


def _fault(forward: Forward, expected: Tensor, attempt: Callable[[], Tensor]) -> str | None:
    try:
        logits = attempt()
    except Exception as error:  # any model's own code may run here
        return f"it cannot run on a shared cache ({first_line(error)})"
    finite = expected.isfinite()
    difference = (logits - expected)[finite].std() / expected[finite].std()
    if difference > TOLERANCE.get(forward.model.dtype, HALF_PRECISION_TOLERANCE):
        return "its logits change when questions share a cache"
    return None
