"""The vLLM backend: its offline engine, fed the token ids that the transformers engine would get."""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil

from attnprobe.engines import vllm_settings
from attnprobe.engines.local_model import LocalModel
from attnprobe.engines.out_of_memory import Memory, advice, place
from attnprobe.engines.reply_text import end_tokens, reply_text
from attnprobe.engines.weights.checkpoint import Checkpoint, usable_window
from attnprobe.engines.weights.hardware import release_memory
from attnprobe.engines.weights.resident import evict
from attnprobe_harness.backends.protocol import Backend, Reply, Request, Target
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError, RunStopped, first_line
from attnprobe_harness.prompts.prompt import shared_length

# What a kill can lose. The tokens are those not shared with the prompt before, and few enough that a batch's
# contexts are still in a GPU's cache when their self-reports follow.
BATCH_REQUESTS = 512
BATCH_TOKENS = 200_000
EXIT_SECONDS = 20


def vllm_target(name: str, entry: ModelEntry) -> Target:
    checkpoint = Checkpoint.of(name, vllm_settings.with_shared_keys(entry))
    model = LocalModel.of(name, checkpoint, devices=("cuda",))
    window, _ = usable_window(name, model.entry, model.config)
    arguments = vllm_settings.engine_arguments(checkpoint, model.settings, model.dtype_name, window)
    engine = VllmEngine(checkpoint, arguments, model.tokenizer, model.memory)
    installed = vllm_settings.installed_version()
    target = model.target(engine, vllm=installed) if installed else model.target(engine)
    return replace(target, check_ready=vllm_settings.require_vllm)


class VllmEngine(Backend):
    def __init__(
        self, checkpoint: Checkpoint, arguments: Mapping[str, Any], tokenizer: Any, memory: Memory
    ) -> None:
        self._checkpoint = checkpoint
        self._arguments = arguments
        self._tokenizer = tokenizer
        self._memory = memory
        self._running = ExitStack()
        self._llm: Any = None

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        for batch in batches(requests):
            if self._llm is None:
                self._llm = self._running.enter_context(self.started())
                self._ends = end_tokens(self._checkpoint.generation_config(), self._tokenizer)
            while batch:
                yield from self._answer(self._llm, batch, self._ends)
                batch = [follow_ups.popleft() for _ in range(min(len(follow_ups), BATCH_REQUESTS))]

    def close(self) -> None:
        self._llm = None
        self._running.close()

    @contextmanager
    def started(self) -> Iterator[Any]:
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for data
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        evict()
        release_memory()
        others = set(multiprocessing.active_children())
        try:
            from vllm import LLM

            llm = LLM(**self._arguments)
        except RuntimeError as error:  # from its engine's own process, which logs the cause
            raise InputError(
                f"vLLM could not start {self._checkpoint.entry.model}: {first_line(error)}\n{self._advice()}"
            ) from None
        except Exception as error:  # its errors share no base class
            cause = " ".join(str(error).split())[:600]
            raise InputError(f"vLLM cannot load {self._checkpoint.entry.model}: {cause}") from None
        try:
            yield llm
        finally:
            _shut_down(llm, set(multiprocessing.active_children()) - others)

    def _answer(self, llm: Any, batch: list[Request], ends: Collection[int]) -> Iterator[Reply]:
        from vllm.lora.request import LoRARequest

        adapter, began = self._checkpoint.entry.adapter, time.perf_counter()
        try:
            outputs = llm.generate(
                [{"prompt_token_ids": ids} for ids in _token_lists(batch)],
                [_sampling_params(request, ends) for request in batch],
                lora_request=LoRARequest("adapter", 1, adapter) if adapter else None,
                use_tqdm=False,
            )
        except Exception as error:
            longest = max(batch, key=lambda request: len(request.prompt))
            raise RunStopped(
                f"vLLM failed in the batch with {place(longest)}: {first_line(error)}\n{self._advice()}"
            ) from None
        latency_s = time.perf_counter() - began
        for request, output in zip(batch, outputs, strict=True):
            (completion,) = output.outputs
            tokens, finish = list(completion.token_ids), completion.finish_reason
            if finish not in ("stop", "length"):
                yield Reply(request, "", "error", latency_s, error=f"vLLM ended the reply with {finish!r}.")
                continue
            text = reply_text(self._tokenizer, tokens, ends, request.stop)
            yield Reply(
                request, text, finish, latency_s, len(tokens), tokens, cached_tokens=output.num_cached_tokens
            )

    def _advice(self) -> str:
        remedies = advice("vllm", self._memory, self._arguments["max_model_len"])
        return f"If its log above says that memory ran out: {remedies}"


def _shut_down(llm: Any, engines: Collection[Any]) -> None:
    """vLLM kills its processes and does not wait, and the next model would find their memory still taken."""
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = [worker for engine in engines for worker in psutil.Process(engine.pid).children(True)]
    llm.llm_engine.engine_core.shutdown()
    for engine in engines:
        engine.join(EXIT_SECONDS)
    psutil.wait_procs(workers, EXIT_SECONDS)


def batches(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """In the order given, in which vLLM computes a shared prefix once, within a batch too."""
    batch: list[Request] = []
    fresh = 0
    for request in requests:
        context, last = request.prompt.context, batch[-1].prompt.context if batch else None
        if len(batch) >= BATCH_REQUESTS or (context is not last and fresh >= BATCH_TOKENS):
            yield batch
            batch, fresh = [], 0
        shared = 0 if last is None else len(context) if context is last else shared_length(last, context)
        fresh += len(request.prompt) - shared
        batch.append(request)
    if batch:
        yield batch


def _token_lists(batch: list[Request]) -> Iterator[list[int]]:
    """The prompts of one context share its integer objects, which take four times the room of the list."""
    context, ids = None, []
    for request in batch:
        if request.prompt.context is not context:
            context, ids = request.prompt.context, request.prompt.context.tolist()
        yield ids + request.prompt.tail.tolist()


def _sampling_params(request: Request, ends: Collection[int]) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    return SamplingParams(
        **{"temperature": 0, **request.sampling.as_data()},
        seed=request.seed,
        max_tokens=request.max_tokens,
        stop=list(request.stop),
        stop_token_ids=sorted(ends),
        detokenize=bool(request.stop),
        skip_special_tokens=False,
        structured_outputs=StructuredOutputsParams(json=request.schema) if request.schema else None,
    )
