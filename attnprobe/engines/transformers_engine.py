"""The transformers backend: generates replies and records their attention in the same passes."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, groupby
from typing import Any, TypeVar

import torch

from attnprobe.attention.errors import UnsupportedModelError
from attnprobe.attention.intercept import intercept
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.rotation import ImmovableError
from attnprobe.engines.decoding.branch import Branch
from attnprobe.engines.decoding.decode import decode, follow
from attnprobe.engines.decoding.json_guide import JsonGuide
from attnprobe.engines.out_of_memory import Memory, advice, place
from attnprobe.engines.passes.choose_pass import choose_pass
from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.lanes import Lanes, Pack, Wave
from attnprobe.engines.passes.whole import WholePass
from attnprobe.engines.reply_text import end_tokens
from attnprobe.engines.weights.hardware import release_memory
from attnprobe_harness.backends.protocol import Backend, Reply, Request
from attnprobe_harness.config.backends import ENGINES
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.scoring.reasoning import Splitter

Read = TypeVar("Read")
Brancher = Callable[[Request], Branch]


class TransformersEngine(Backend):
    abilities = ENGINES["transformers"].abilities
    unsupported_errors = (UnsupportedModelError,)

    def __init__(
        self,
        load_model: Callable[[], Any],
        tokenizer: Any,
        memory: Memory = lambda _: None,
        expect: Callable[[int], None] = lambda _: None,
        splitter: Splitter | None = None,
        hooked: bool = False,
    ) -> None:
        """`expect` is told the first request's length in tokens, before the model is loaded.

        A `hooked` model runs one trial at a time, in the passes that `generate` would make. A hook may read any
        row of a pass or count the passes, so no trial run could show that a faster path suits it.
        """
        self._load_model = load_model
        self._tokenizer = tokenizer
        self._memory = memory
        self._expect = expect
        self._hooked = hooked
        self._splitter = splitter or Splitter()
        self._forward: Forward | None = None
        self._lanes: Lanes | None = None
        self._listener: Callable[[int], None] = lambda _: None

    def report_work(self, listener: Callable[[int], None]) -> None:
        self._listener = listener

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        requests = iter(requests)
        if (first := next(requests, None)) is None:
            return  # a finished run loads no model
        with self._attached(first) as (lanes, branch):
            for wave in lanes.waves(chain([first], requests), first.next_context):
                yield from self._answer(lanes, branch, wave)
                while follow_ups:
                    later = _gathered([follow_ups.popleft() for _ in range(len(follow_ups))])
                    for more in lanes.waves(later, wave[-1].upcoming):
                        yield from self._answer(lanes, branch, more)

    def last_rows(
        self, requests: Iterable[Request], read: Callable[[Request, LayerCall], Read]
    ) -> Iterator[tuple[Request, dict[int, Read]]]:
        """By layer, what `read` makes of the call that ends each prompt. Prompts that start alike share a cache."""
        requests = iter(requests)
        if (first := next(requests, None)) is None:
            return
        with self._attached(first) as (lanes, _):
            for request in chain([first], requests):
                yield request, self._last_row(lanes, request, read)

    @torch.inference_mode()
    def _last_row(
        self, lanes: Lanes, request: Request, read: Callable[[Request, LayerCall], Read]
    ) -> dict[int, Read]:
        found: dict[int, Read] = {}

        def watch(call: LayerCall) -> None:
            if call.mask.queries.stop == len(request.prompt):
                found[call.layer] = read(request, call)

        assert self._forward is not None
        self._forward.watcher = watch
        try:
            with self._within_memory(request):
                lanes.start([Pack([request], None)])
        finally:
            self._forward.watcher = None
        return found

    def why_immovable(self, request: Request) -> str | None:
        """Only the loaded model can tell for sure. `request` is one that is about to be asked."""
        with self._attached(request):
            assert self._forward is not None
            try:
                self._forward.rotation()
            except ImmovableError as error:
                return error.cause
        return None

    def close(self) -> None:
        self._forward = self._lanes = None

    def _answer(self, lanes: Lanes, branch: Brancher, wave: Wave) -> Iterator[Reply]:
        for following, packs in groupby(wave, lambda pack: pack.requests[0].forced_tokens is not None):
            if not following:
                yield from self._decode(lanes, branch, list(packs))
                continue
            for pack in packs:
                with self._within_memory(pack.requests[0]):
                    replies = follow(lanes, pack, [*map(branch, pack.requests)])
                yield from replies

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
    def _attached(self, first: Request) -> Iterator[tuple[Lanes, Brancher]]:
        """The weights and the caches outlast this, and the hooks on the model do not."""
        if self._forward is None:
            self._expect(len(first.prompt) + first.max_tokens)
            with self._within_memory(first, "while loading the model for"):
                self._forward = Forward(self._load_model())
        forward = self._forward
        forward.on_pass = self._listener
        with _evaluating(forward.model), intercept(forward.model, forward.attend):
            if self._lanes is None:
                with self._within_memory(first), torch.inference_mode():
                    self._lanes = Lanes(forward, WholePass(forward)) if self._hooked else choose_pass(forward)
            yield self._lanes, self._brancher(forward.model)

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
