"""Jobs on one long prompt of random tokens, for a model on any device."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from attnprobe import AttentionProbe
from attnprobe.engines.transformers_engine import TransformersEngine
from attnprobe_harness.backends.protocol import Intervention, Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.prompts.prompt import Prompt

ROWS, QUESTIONS, NEW_TOKENS = 32, 8, 16
NO_TEXT = SimpleNamespace(eos_token_id=None, decode=lambda *_, **__: "")
Job = Callable[[Any, int], None]  # is given the model and the length


@torch.inference_mode()
def _one_pass(steering: Callable[[int], dict[str, Any]] | None, model: Any, length: int) -> None:
    ids = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    with AttentionProbe(model, _spans(length), ROWS, **steering(length)) if steering else nullcontext():
        model(ids, logits_to_keep=1)


def _questions(change: str | None, model: Any, length: int) -> None:
    """On two contexts, the second of which shares the first 95%."""
    config = model.config
    draw = partial(np.random.default_rng(0).integers, config.vocab_size, dtype=np.int32)
    first, fork = draw(size=length - ROWS - NEW_TOKENS), length * 95 // 100
    target = np.full((config.num_hidden_layers, config.num_attention_heads, ROWS), 0.05, dtype=np.float32)
    plans = {
        "restore": Intervention(rows=ROWS, target=target),
        "near": Intervention(rows=ROWS, moved=("rule", length // 2 - 100)),
    }
    plan = plans[change] if change else None
    requests = [
        Request(
            "",
            Prompt([], context, draw(size=ROWS), None, _spans(length), ""),
            NEW_TOKENS,
            Sampling(),
            intervention=plan,
        )
        for context in (first, np.concatenate([first[:fork], draw(size=len(first) - fork)]))
        for _ in range(QUESTIONS)
    ]
    assert len([*TransformersEngine(lambda: model, NO_TEXT).generate(requests, deque())]) == len(requests)


def _spans(length: int) -> dict[str, list[tuple[int, int]]]:
    return {"rule": [(length // 2, length // 2 + 14)]}


PASSES: dict[str, Job] = {
    "plain": partial(_one_pass, None),
    "probe": partial(_one_pass, lambda _: {}),
    "target on the last rows": partial(
        _one_pass, lambda n: {"target": {"rule": 0.05}, "bias_from": n - ROWS}
    ),
    "near on the last rows": partial(
        _one_pass, lambda n: {"near": {"rule": n // 2 - 100}, "bias_from": n - ROWS}
    ),
    "bias on every row": partial(_one_pass, lambda _: {"bias": {"rule": -math.inf}}),
}
SWEEPS: dict[str, Job] = {
    f"2 contexts × {QUESTIONS} questions": partial(_questions, None),
    "the same, restored": partial(_questions, "restore"),
    "the same, moved near": partial(_questions, "near"),
}
JOBS = PASSES | SWEEPS


def least_gigabytes(model: Any, length: int) -> float:
    """The weights and one whole cache."""
    config = model.config
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * length
    return (model.num_parameters() + cached) * model.dtype.itemsize / 1e9
