"""The transformers backend: generates replies and records their attention in the same passes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any

import torch

from attnprobe.attention.intercept import intercept
from attnprobe.engines.decoding.branch import Branch
from attnprobe.engines.decoding.decode import decode, follow
from attnprobe.engines.decoding.json_guide import JsonGuide
from attnprobe.engines.out_of_memory import Memory, advice, place
from attnprobe.engines.passes.choose_pass import choose_pass
from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.lanes import Lanes, Wave
from attnprobe.engines.reply_text import end_tokens
from attnprobe.engines.weights.hardware import release_memory
from attnprobe_harness.backends.protocol import Answerer, Followed, Reply, Request
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.prompts.tokenizer import TokenIds
from attnprobe_harness.scoring.reasoning import Splitter

Brancher = Callable[[Request], Branch]
Loader = Callable[[Request], tuple[Lanes, Brancher]]


class TransformersEngine:
    def __init__(
        self,
        load_model: Callable[[], Any],
        tokenizer: Any,
        memory: Memory = lambda _: None,
        expect: Callable[[int], None] = lambda _: None,
        splitter: Splitter | None = None,
    ) -> None:
        """`expect` is told the first request's length in tokens, before the model is loaded."""
        self._load_model = load_model
        self._tokenizer = tokenizer
        self._memory = memory
        self._expect = expect
        self._splitter = splitter or Splitter()

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        with self._loading() as load:
            for lanes, branch, wave in _waves(load, requests):
                yield from self._decode(lanes, branch, wave)
                while follow_ups:
                    later = _gathered([follow_ups.popleft() for _ in range(len(follow_ups))])
                    for more in lanes.waves(later, wave[-1].upcoming):
                        yield from self._decode(lanes, branch, more)

    @contextmanager
    def opened(self) -> Iterator[Answerer]:
        with self._loading() as load:

            def answer(requests: Sequence[Request], upcoming: TokenIds | None) -> Iterator[Reply]:
                for lanes, branch, wave in _waves(load, requests, upcoming):
                    yield from self._decode(lanes, branch, wave)

            yield answer

    def follow(self, requests: Iterable[Request]) -> Generator[Followed]:
        with self._loading() as load:
            for lanes, branch, wave in _waves(load, requests):
                for pack in wave:
                    branches = [*map(branch, pack.requests)]
                    with self._within_memory(pack.requests[0]):
                        counts = follow(lanes, pack, branches)
                    for ended, same in zip(branches, counts, strict=True):
                        yield Followed(ended.request, ended.attention(), same)

    def _decode(self, lanes: Lanes, branch: Brancher, wave: Wave) -> Iterator[Reply]:
        unanswered = {id(request): request for pack in wave for request in pack.requests}
        try:
            with self._within_memory(wave[0].requests[0]):
                for reply in decode(lanes, wave, branch):
                    del unanswered[id(reply.request)]
                    yield reply
        except RunStopped:
            if len(wave) == 1:
                raise
            lanes.narrow()
        else:
            return
        release_memory()  # outside the handler, whose traceback holds the wave's caches
        for alone in lanes.waves(unanswered.values(), wave[-1].upcoming):
            yield from self._decode(lanes, branch, alone)

    def _brancher(self, model: Any) -> Brancher:
        ends = end_tokens(model.generation_config, self._tokenizer)
        vocabulary = cache(partial(JsonGuide.vocabulary, self._tokenizer, ends))

        def branch(request: Request) -> Branch:
            guide = JsonGuide(vocabulary(), request.schema) if request.schema else None
            return Branch(request, self._tokenizer, ends, guide, self._splitter)

        return branch

    @contextmanager
    def _loading(self) -> Iterator[Loader]:
        """The model is loaded for the first request, so a finished run loads none."""
        loaded: list[tuple[Lanes, Brancher]] = []
        with ExitStack() as stack:

            def load(first: Request) -> tuple[Lanes, Brancher]:
                if not loaded:
                    self._expect(len(first.prompt) + first.max_tokens)
                    with self._within_memory(first, "while loading the model for"):
                        model = self._load_model()
                    forward = Forward(model)
                    stack.enter_context(_evaluating(model))
                    stack.enter_context(intercept(model, forward.attend))
                    with self._within_memory(first), torch.inference_mode():
                        loaded.append((choose_pass(forward), self._brancher(model)))
                return loaded[0]

            yield load

    @contextmanager
    def _within_memory(self, request: Request, when: str = "on") -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # MPS and the CPU raise a plain RuntimeError.
            if not any(
                words in str(error) for words in ("out of memory", "can't allocate memory")
            ) and not isinstance(error, torch.OutOfMemoryError):
                raise
            remedies = advice("transformers", self._memory, len(request.prompt) + request.max_tokens)
            raise RunStopped(f"The device ran out of memory {when} {place(request)}. {remedies}") from None


def _waves(
    load: Loader, requests: Iterable[Request], upcoming: TokenIds | None = None
) -> Iterator[tuple[Lanes, Brancher, Wave]]:
    requests = iter(requests)
    if first := next(requests, None):
        lanes, branch = load(first)
        yield from ((lanes, branch, wave) for wave in lanes.waves(chain([first], requests), upcoming))


def _gathered(requests: Sequence[Request]) -> list[Request]:
    """The replies of a wave's contexts end in any order, and their follow-ups with them."""
    by_context = defaultdict(list)
    for request in requests:
        by_context[id(request.prompt.context)].append(request)
    return [request for alike in by_context.values() for request in alike]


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
