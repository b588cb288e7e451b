"""The transformers backend: generates replies and records their attention in the same passes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain, groupby, pairwise
from typing import Any

import torch

from attnprobe.attention.intercept import intercept
from attnprobe.engines.branch import Branch
from attnprobe.engines.choose_pass import Passes, choose_pass
from attnprobe.engines.decode import decode, follow
from attnprobe.engines.forward import Forward
from attnprobe.engines.json_guide import JsonGuide
from attnprobe.engines.out_of_memory import Memory, advice, place
from attnprobe.engines.reply_text import end_tokens
from harness.backends.protocol import Answerer, Followed, Reply, Request
from harness.errors import RunStopped
from harness.prompts.tokenizer import TokenIds


class TransformersEngine:
    def __init__(
        self, load_model: Callable[[], Any], tokenizer: Any, memory: Memory = lambda _: None
    ) -> None:
        self._load_model = load_model
        self._tokenizer = tokenizer
        self._memory = memory

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        with self.opened() as answer:
            for group, upcoming in _with_upcoming(requests):
                while group:
                    yield from answer(group, upcoming)
                    group = [follow_ups.popleft() for _ in range(len(follow_ups))]

    @contextmanager
    def opened(self) -> Iterator[Answerer]:
        """A finished run loads no model."""
        with ExitStack() as stack:
            loaded: list[tuple[Passes, Callable[[Request], Branch]]] = []

            def answer(requests: Sequence[Request], upcoming: TokenIds | None) -> Iterator[Reply]:
                if requests and not loaded:
                    model, passes = stack.enter_context(self._loaded(requests))
                    loaded.append((passes, self._brancher(model)))
                for passes, branch in loaded:
                    for pack in _packs(passes, requests):
                        with self._within_memory(pack):
                            yield from decode(passes, [*map(branch, pack)], upcoming)

            yield answer

    def follow(self, requests: Iterable[Request]) -> Generator[Followed]:
        contexts = _with_upcoming(requests)
        first = next(contexts, None)
        if first is None:
            return
        with self._loaded(first[0]) as (model, passes):
            ends = end_tokens(model.generation_config, self._tokenizer)
            for group, upcoming in chain([first], contexts):
                for pack in _packs(passes, group):
                    branches = [Branch(request, self._tokenizer, ends, None) for request in pack]
                    with self._within_memory(pack):
                        counts = follow(passes, branches, [request.given for request in pack], upcoming)
                    for branch, same in zip(branches, counts, strict=True):
                        yield Followed(branch.request, branch.attention(), same)

    def _brancher(self, model: Any) -> Callable[[Request], Branch]:
        ends = end_tokens(model.generation_config, self._tokenizer)
        vocabulary = cache(partial(JsonGuide.vocabulary, self._tokenizer, ends))

        def branch(request: Request) -> Branch:
            guide = JsonGuide(vocabulary(), request.schema) if request.schema else None
            return Branch(request, self._tokenizer, ends, guide)

        return branch

    @contextmanager
    def _loaded(self, first: Sequence[Request]) -> Iterator[tuple[Any, Passes]]:
        with self._within_memory(first, "while loading the model for"):
            model = self._load_model()
        forward = Forward(model)
        with _evaluating(model), intercept(model, forward.observe):
            with self._within_memory(first), torch.inference_mode():
                passes = choose_pass(forward)
            yield model, passes

    @contextmanager
    def _within_memory(self, pack: Sequence[Request], when: str = "on") -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # MPS and the CPU raise a plain RuntimeError.
            if not any(
                words in str(error) for words in ("out of memory", "can't allocate memory")
            ) and not isinstance(error, torch.OutOfMemoryError):
                raise
            remedies = advice("transformers", self._memory, len(pack[0].prompt) + pack[0].max_tokens)
            raise RunStopped(f"The device ran out of memory {when} {place(pack[0])}. {remedies}") from None


def _with_upcoming(requests: Iterable[Request]) -> Iterator[tuple[list[Request], TokenIds | None]]:
    for group, following in pairwise(chain(_by_context(requests), [[]])):
        yield group, following[0].prompt.context if following else None


def _packs(passes: Passes, requests: Sequence[Request]) -> Iterator[list[Request]]:
    for alike in _by_context(requests):
        size = passes.pack_size(alike)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _by_context(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """Neighbours that can decode together: on one context, with the same spans measured and hidden."""
    groups = groupby(requests, lambda r: (id(r.prompt.context), tuple(r.prompt.spans), r.hidden))
    return (list(group) for _, group in groups)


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
