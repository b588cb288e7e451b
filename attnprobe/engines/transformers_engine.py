"""The transformers backend: generates replies and records their attention in the same passes."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, groupby, pairwise
from typing import Any

import torch

from attnprobe.attention.intercept import intercept
from attnprobe.engines.branch import Branch
from attnprobe.engines.choose_pass import choose_pass
from attnprobe.engines.forward import Forward, Step
from attnprobe.engines.json_guide import JsonGuide
from attnprobe.engines.packed import PackedPass
from attnprobe.engines.whole import WholePass
from harness.backends.protocol import Reply, Request
from harness.errors import InputError
from harness.prompts.tokenizer import TokenIds


class TransformersEngine:
    def __init__(self, load_model: Callable[[], Any], tokenizer: Any) -> None:
        self._load_model = load_model
        self._tokenizer = tokenizer

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        contexts = _by_context(requests)
        first = next(contexts, None)
        if first is None:
            return  # a finished run loads no model
        model = self._load_model()
        forward, end_tokens = Forward(model), _end_tokens(model, self._tokenizer)
        vocabulary = cache(partial(JsonGuide.vocabulary, self._tokenizer, end_tokens))

        def branch(request: Request) -> Branch:
            guide = JsonGuide(vocabulary(), request.schema) if request.schema else None
            return Branch(request, self._tokenizer, end_tokens, guide)

        with _evaluating(model), intercept(model, forward.observe):
            with torch.inference_mode():
                passes = choose_pass(forward)
            for group, following in pairwise(chain([first], contexts, [[]])):
                upcoming = following[0].prompt.context if following else None
                while group:
                    for alike in _by_context(group):
                        size = passes.pack_size(alike)
                        for start in range(0, len(alike), size):
                            yield from _decode(passes, [*map(branch, alike[start : start + size])], upcoming)
                    group = [follow_ups.popleft() for _ in range(len(follow_ups))]


def _by_context(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """Neighbours that can decode together: on one context, with the same spans measured."""
    groups = groupby(requests, lambda request: (id(request.prompt.context), tuple(request.prompt.spans)))
    return (list(group) for _, group in groups)


@torch.inference_mode()
def _decode(
    passes: PackedPass | WholePass, pack: Sequence[Branch], upcoming: TokenIds | None
) -> Iterator[Reply]:
    began = time.perf_counter()
    running = list(range(len(pack)))
    step = passes.start([branch.request for branch in pack], upcoming)
    while True:
        tokens = _choose_tokens(step, [pack[index] for index in running])
        for row, index in enumerate(running):
            pack[index].append(tokens[row], step, row)
            if pack[index].finish:
                yield pack[index].reply(time.perf_counter() - began)
        tokens = [token for index, token in zip(running, tokens, strict=True) if not pack[index].finish]
        running = [index for index in running if not pack[index].finish]
        if not running:
            return
        step = passes.advance(running, tokens)


def _choose_tokens(step: Step, branches: Sequence[Branch]) -> list[int]:
    if not step.logits.amax(dim=-1).isfinite().all():
        raise InputError(
            "The model's logits are not finite, which float16 often causes. "
            "Set load: {dtype: bfloat16} or {dtype: float32} in its entry."
        )
    return torch.stack(
        [branch.choose(row) for row, branch in zip(step.logits, branches, strict=True)]
    ).tolist()


def _end_tokens(model: Any, tokenizer: Any) -> set[int]:
    declared = getattr(model.generation_config, "eos_token_id", None)
    return {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """A user's own model is left in the mode that it came in."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
