"""`near` against `restore`: 8 questions of 16 new tokens on a cached context of 2,000. Medians of five runs."""

from collections import deque
from collections.abc import Iterator
from statistics import median

import numpy as np
from long_jobs import NEW_TOKENS, NO_TEXT, QUESTIONS, ROWS
from measuring import MODEL, Figure, timed
from transformers import AutoModelForCausalLM

from attnprobe.engines.transformers_engine import TransformersEngine
from attnprobe_harness.backends.protocol import Intervention, Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.prompts.prompt import Prompt

LENGTH, RUNS = 2000, 5


def measure() -> Iterator[Figure]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.generation_config.eos_token_id = None  # so that every reply has the same length
    ids = np.random.default_rng(0).integers(100, 40_000, LENGTH + QUESTIONS * ROWS, dtype=np.int32)
    context, tails = ids[:LENGTH], np.split(ids[LENGTH:], QUESTIONS)
    shape = model.config.num_hidden_layers, model.config.num_attention_heads, ROWS
    plans = {
        "restore": Intervention(rows=ROWS, target=np.full(shape, 0.05, np.float32)),
        "near": Intervention(rows=ROWS, moved=("rule", LENGTH - 100)),
    }
    engine = TransformersEngine(lambda: model, NO_TEXT)

    def seconds(plan: Intervention | None) -> float:
        prompts = [Prompt([], context, tail, None, {"rule": [(10, 24)]}, "") for tail in tails]
        requests = [Request("", prompt, NEW_TOKENS, Sampling(), intervention=plan) for prompt in prompts]
        return timed(lambda: [*engine.generate(requests, deque())])[1]

    seconds(None)  # caches the context, which would cost both the same
    restore, near = zip(*([seconds(plan) for plan in plans.values()] for _ in range(RUNS)), strict=True)
    yield Figure("restore", median(restore), " s")
    yield Figure("near, the first time, when it also learns how keys turn", near[0], " s")
    yield Figure("near over restore", median(near) / median(restore), "×", at_most=1.25)
