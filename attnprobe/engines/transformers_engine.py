"""The transformers backend, which generates replies and records their attention in the same passes.

Requests whose prompts share a long prefix, the *context*, form a group on one KV cache, and a decode batch is the
groups that run in the same forward passes.
"""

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
from attnprobe.attention.rope import ImmovableError
from attnprobe.engines.decoding import NewBuilder, ReplyBuilder, decode, teacher_force
from attnprobe.engines.passes.forward import InstrumentedModel
from attnprobe.engines.passes.runners import FullPromptRunner
from attnprobe.engines.passes.scheduler import MAX_BATCH_SLOTS, BatchScheduler, DecodeBatch, PrefixGroup
from attnprobe.engines.passes.self_check import choose_scheduler
from attnprobe.engines.reply_text import end_tokens
from attnprobe.engines.token_choice import JsonConstraint, constraint_vocabulary
from attnprobe.engines.weights.hardware import release_memory
from attnprobe.engines.weights.memory import MemoryEstimator, describe_request, out_of_memory_advice
from attnprobe_harness.backends.protocol import Backend, Reply, Request
from attnprobe_harness.config.models import ENGINES
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.scoring.reasoning import ReasoningSplitter

ReadResult = TypeVar("ReadResult")

MEMORY_REMEDIES = (
    "Free the device or give the process more GPUs, set load: {dtype: bfloat16} or a "
    "quantization_config, or take the longest lengths out of the suite."
)


class TransformersEngine(Backend):
    """Answers requests with a transformers model, which it loads for the first of them."""

    abilities = ENGINES["transformers"].abilities
    unsupported_errors = (UnsupportedModelError,)

    def __init__(
        self,
        load_model: Callable[[], Any],
        tokenizer: Any,
        estimate_memory: MemoryEstimator = lambda _: None,
        reserve_context: Callable[[int], None] = lambda _: None,
        splitter: ReasoningSplitter | None = None,
        hooked: bool = False,
    ) -> None:
        """Make the engine. `reserve_context` is told the first request's length, before the model is loaded.

        `hooked` says that the user has attached hooks or patches to the model. It then runs one request at a time,
        in the passes that `generate` would make, since a hook may read any token of a pass or count the passes.
        """
        self._load_model = load_model
        self._tokenizer = tokenizer
        self._estimate_memory = estimate_memory
        self._reserve_context = reserve_context
        self._hooked = hooked
        self._splitter = splitter or ReasoningSplitter()
        self._model: InstrumentedModel | None = None
        self._scheduler: BatchScheduler | None = None
        self._work_listener: Callable[[int], None] = lambda _: None

    @property
    def cache_tokens(self) -> int:
        return self._scheduler.batch_slots if self._scheduler else MAX_BATCH_SLOTS

    def report_work(self, listener: Callable[[int], None]) -> None:
        self._work_listener = listener

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        requests = iter(requests)
        if (first := next(requests, None)) is None:
            return  # A finished run loads no model.
        with self._intercepted(first) as (model, scheduler):
            new_builder = self._builder_factory(model)
            for batch in scheduler.batches(chain([first], requests), first.next_context):
                yield from self._answer(scheduler, batch, new_builder)
                while follow_ups:
                    pending = _grouped_by_context([follow_ups.popleft() for _ in range(len(follow_ups))])
                    for follow_up_batch in scheduler.batches(pending, batch[-1].next_context):
                        yield from self._answer(scheduler, follow_up_batch, new_builder)

    def last_rows(
        self, requests: Iterable[Request], read: Callable[[Request, LayerCall], ReadResult]
    ) -> Iterator[tuple[Request, dict[int, ReadResult]]]:
        """Yield each request with, by layer, what `read` returns for the attention call on its last prompt token.

        Nothing is generated. Prompts that start alike share a cache.
        """
        requests = iter(requests)
        if (first := next(requests, None)) is None:
            return
        with self._intercepted(first) as (model, scheduler):
            for request in chain([first], requests):
                yield request, self._read_last_row(model, scheduler, request, read)

    def why_keys_cannot_move(self, request: Request) -> str | None:
        with self._intercepted(request) as (model, _):
            try:
                model.key_rotation()
            except ImmovableError as error:
                return error.cause
        return None

    def close(self) -> None:
        self._model = None
        self._scheduler = None

    @torch.inference_mode()
    def _read_last_row(
        self,
        model: InstrumentedModel,
        scheduler: BatchScheduler,
        request: Request,
        read: Callable[[Request, LayerCall], ReadResult],
    ) -> dict[int, ReadResult]:
        by_layer: dict[int, ReadResult] = {}

        def observe(call: LayerCall) -> None:
            if call.mask.queries.stop == len(request.prompt):
                by_layer[call.layer] = read(request, call)

        model.observer = observe
        try:
            with self._stop_if_out_of_memory(request):
                scheduler.start([PrefixGroup([request], next_context=None)])
        finally:
            model.observer = None
        return by_layer

    def _answer(
        self, scheduler: BatchScheduler, batch: DecodeBatch, new_builder: NewBuilder
    ) -> Iterator[Reply]:
        """Yield a batch's replies. Groups that generate run together, and teacher-forced ones run one by one."""
        for is_teacher_forced, groups in groupby(batch, lambda group: group.is_teacher_forced):
            if not is_teacher_forced:
                yield from self._decode(scheduler, list(groups), new_builder)
                continue
            for group in groups:
                with self._stop_if_out_of_memory(group.requests[0]):
                    builders = [new_builder(request) for request in group.requests]
                    replies = teacher_force(scheduler, group, builders)
                yield from replies

    def _decode(
        self, scheduler: BatchScheduler, batch: DecodeBatch, new_builder: NewBuilder
    ) -> Iterator[Reply]:
        """Generate a batch's replies. If several groups run out of memory together, retry them one at a time."""
        unanswered = {id(request): request for group in batch for request in group.requests}
        try:
            with self._stop_if_out_of_memory(batch[0].requests[0]):
                for reply in decode(scheduler, batch, new_builder):
                    del unanswered[id(reply.request)]
                    yield reply
        except RunStopped:
            if len(batch) == 1:
                raise
            scheduler.stop_batching()
        else:
            return
        release_memory()  # This is outside the handler, whose traceback holds the batch's caches.
        for single_group in scheduler.batches(unanswered.values(), batch[-1].next_context):
            yield from self._decode(scheduler, single_group, new_builder)

    def _builder_factory(self, model: InstrumentedModel) -> NewBuilder:
        """Return the function that starts a request's reply."""
        end_ids = end_tokens(model.model.generation_config, self._tokenizer)
        get_vocabulary = cache(partial(constraint_vocabulary, self._tokenizer, end_ids))

        def new_builder(request: Request) -> ReplyBuilder:
            constraint = JsonConstraint(get_vocabulary(), request.schema) if request.schema else None
            return ReplyBuilder(request, self._tokenizer, end_ids, constraint, self._splitter)

        return new_builder

    @contextmanager
    def _intercepted(self, first: Request) -> Iterator[tuple[InstrumentedModel, BatchScheduler]]:
        """Yield the model, loaded if need be and with its attention intercepted, and its scheduler.

        `first` is the first request, for which memory is reserved. The weights and caches outlast the block.
        """
        if self._model is None:
            self._reserve_context(len(first.prompt) + first.max_tokens)
            with self._stop_if_out_of_memory(first, when="while loading the model for"):
                self._model = InstrumentedModel(self._load_model())
        model = self._model
        model.on_pass = self._work_listener
        with _eval_mode(model.model), intercept(model.model, model.attend):
            if self._scheduler is None:
                with self._stop_if_out_of_memory(first), torch.inference_mode():
                    if self._hooked:
                        self._scheduler = BatchScheduler(model, FullPromptRunner(model))
                    else:
                        self._scheduler = choose_scheduler(model)
            yield model, self._scheduler

    @contextmanager
    def _stop_if_out_of_memory(self, request: Request, when: str = "on") -> Iterator[None]:
        """Turn an out-of-memory error into a `RunStopped` that names the request and says what to do."""
        try:
            yield
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            tokens = len(request.prompt) + request.max_tokens
            advice = out_of_memory_advice(self._estimate_memory, tokens, MEMORY_REMEDIES)
            raise RunStopped(
                f"The device ran out of memory {when} {describe_request(request)}. {advice}"
            ) from None


def _is_out_of_memory(error: RuntimeError) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    # MPS and the CPU raise a plain RuntimeError.
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


def _grouped_by_context(requests: Sequence[Request]) -> list[Request]:
    """Put the requests of each context next to each other. A batch's follow-ups arrive in any order."""
    by_context = defaultdict(list)
    for request in requests:
        by_context[id(request.prompt.context)].append(request)
    return list(chain.from_iterable(by_context.values()))


@contextmanager
def _eval_mode(model: Any) -> Iterator[None]:
    """Run the block in evaluation mode, and then leave a user's own model in the mode that it came in."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
