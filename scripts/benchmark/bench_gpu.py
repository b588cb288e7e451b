"""A random Llama-3.1-8B shape in bfloat16 on one 80 GB card: medians of 3 alternating runs."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from measuring import Figure, timed
from transformers import AutoModelForCausalLM, LlamaConfig

from attnprobe import AttentionProbe
from attnprobe.engines.transformers_engine import TransformersEngine
from harness.backends.protocol import Intervention, Request
from harness.prompts.prompt import Prompt
from harness.spec.sampling import Sampling

LENGTHS = (8192, 32_768, 131_072)
ROWS, QUESTIONS, NEW_TOKENS = 32, 8, 16
CONFIG = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=LENGTHS[-1],
    eos_token_id=None,
    rope_parameters={"rope_type": "default", "rope_theta": 5e5},
)
CACHE_BYTES_PER_TOKEN = 2 * 2 * CONFIG.num_hidden_layers * CONFIG.num_key_value_heads * CONFIG.head_dim
NO_TEXT = SimpleNamespace(eos_token_id=None, decode=lambda *_, **__: "")
Work = Callable[[], object]


@torch.inference_mode()
def _one_pass(model: Any, length: int, steering: dict[str, Any] | None) -> None:
    ids = torch.randint(CONFIG.vocab_size, (1, length), device=model.device)
    spans = {"rule": (length // 2, length // 2 + 14)}
    with nullcontext() if steering is None else AttentionProbe(model, spans, ROWS, **steering):
        model(ids, logits_to_keep=1)


def _questions(model: Any, length: int, plan: Intervention | None) -> None:
    draw = partial(np.random.default_rng(0).integers, CONFIG.vocab_size, dtype=np.int32)
    context, spans = draw(size=length - ROWS - NEW_TOKENS), {"rule": [(length // 2, length // 2 + 14)]}
    prompts = [Prompt([], context, draw(size=ROWS), None, spans, "") for _ in range(QUESTIONS)]
    requests = [replace(Request("", prompt, NEW_TOKENS, Sampling()), intervention=plan) for prompt in prompts]
    assert len([*TransformersEngine(lambda: model, NO_TEXT).generate(requests, deque())]) == QUESTIONS


def _passes(model: Any, length: int) -> dict[str, Work]:
    steerings: dict[str, Any] = {
        "plain": None,
        "probe": {},
        "target on the last rows": {"target": {"rule": 0.05}, "bias_from": length - ROWS},
        "bias on every row": {"bias": {"rule": -math.inf}},
    }
    return {name: partial(_one_pass, model, length, steering) for name, steering in steerings.items()}


def _packs(model: Any, length: int) -> dict[str, Work]:
    target = np.full((CONFIG.num_hidden_layers, CONFIG.num_attention_heads, ROWS), 0.05, dtype=np.float32)
    plans = {"questions": None, "restored questions": Intervention(rows=ROWS, target=target)}
    return {f"{QUESTIONS} {name}": partial(_questions, model, length, plan) for name, plan in plans.items()}


def _cost(work: Work) -> tuple[float, float]:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    return timed(lambda: (work(), torch.cuda.synchronize()))[1], torch.cuda.max_memory_allocated() / 1e9


def _waits_per_pass(model: Any, work: Work) -> float:
    """How often the host waits for the card. A wait in each layer would make it 32 or more."""
    passes = []
    with (
        warnings.catch_warnings(record=True) as caught,
        model.register_forward_hook(lambda *_: passes.append(1)),
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught) / len(passes)


def measure() -> Iterator[Figure]:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            CONFIG, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).eval()
    weights = torch.cuda.memory_allocated() / 1e9
    yield Figure(f"weights on {torch.cuda.get_device_name()}", weights, " GB")
    for name, work in {**_passes(model, LENGTHS[0]), **_packs(model, LENGTHS[0])}.items():
        yield Figure(f"{name}, host waits a pass", _waits_per_pass(model, work), at_most=16)
    for length in LENGTHS:
        packs = _packs(model, length)
        works = {**_passes(model, length), **packs}
        rounds = [{name: _cost(work) for name, work in works.items()} for _ in range(3)]
        seconds, peak = ({name: median(one[name][at] for one in rounds) for name in works} for at in (0, 1))
        least = weights + CACHE_BYTES_PER_TOKEN * length / 1e9
        yield Figure(f"{length:,} tokens, plain time", seconds["plain"], " s")
        yield Figure(f"{length:,} tokens, plain peak memory", peak["plain"], " GB")
        for name in list(works)[1:]:
            slowest, largest = (1.05, 1.05) if name == "probe" else (math.inf, 1.25)
            yield Figure(f"  {name}, time", seconds[name] / seconds["plain"], "×", at_most=slowest)
            over, reference = ("weights and one cache", least) if name in packs else ("plain", peak["plain"])
            yield Figure(f"  {name}, memory over {over}", peak[name] / reference, "×", at_most=largest)
