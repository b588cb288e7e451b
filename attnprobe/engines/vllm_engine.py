"""The vLLM backend, which feeds vLLM's offline engine the token ids that the transformers engine would get."""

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
from attnprobe.engines.reply_text import end_tokens, reply_text
from attnprobe.engines.weights.checkpoint import Checkpoint, usable_window
from attnprobe.engines.weights.hardware import release_memory
from attnprobe.engines.weights.memory import MemoryEstimator, describe_request, out_of_memory_advice
from attnprobe.engines.weights.model_cache import evict_kept_model
from attnprobe_harness.backends.protocol import Backend, Reply, Request, Target
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError, RunStopped, first_line
from attnprobe_harness.prompts.prompt import shared_length

# A batch's replies arrive together, so these bound what a killed run loses. The tokens counted are those not shared
# with the prompt before. They are few enough that a batch's prefixes are still cached when its follow-ups run:
# the requests that the caller adds in answer to a reply.
BATCH_REQUESTS = 512
BATCH_TOKENS = 200_000
EXIT_SECONDS = 20
MEMORY_REMEDIES = (
    "Lower context_window, or under load set tensor_parallel_size, gpu_memory_utilization, "
    "max_num_seqs or quantization."
)


def vllm_target(name: str, entry: ModelEntry) -> Target:
    """Describe a model of models.yaml for the harness. vLLM need not be installed until a request is made."""
    checkpoint = Checkpoint.of(name, vllm_settings.with_portable_keys(entry))
    model = LocalModel.of(name, checkpoint, devices=("cuda",))
    window, _ = usable_window(name, model.entry, model.config)
    arguments = vllm_settings.engine_arguments(checkpoint, model.load_settings, model.dtype_name, window)
    engine = VllmEngine(checkpoint, arguments, model.tokenizer, model.estimate_memory)
    installed = vllm_settings.installed_version()
    target = model.target(engine, vllm=installed) if installed else model.target(engine)
    return replace(target, check_ready=vllm_settings.require_vllm)


class VllmEngine(Backend):
    """Answers requests with vLLM, which it starts for the first of them. It cannot measure attention."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        arguments: Mapping[str, Any],
        tokenizer: Any,
        estimate_memory: MemoryEstimator,
    ) -> None:
        self._checkpoint = checkpoint
        self._arguments = arguments
        self._tokenizer = tokenizer
        self._estimate_memory = estimate_memory
        self._exit_stack = ExitStack()
        self._llm: Any = None
        self._end_ids: Collection[int] = ()

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        for batch in batches(requests):
            if self._llm is None:
                self._llm = self._exit_stack.enter_context(self.started())
                self._end_ids = end_tokens(self._checkpoint.generation_config(), self._tokenizer)
            while batch:
                yield from self._answer(batch)
                batch = [follow_ups.popleft() for _ in range(min(len(follow_ups), BATCH_REQUESTS))]

    def close(self) -> None:
        self._llm = None
        self._exit_stack.close()

    @contextmanager
    def started(self) -> Iterator[Any]:
        """Start vLLM and yield its `LLM`. Its processes have exited by the end of the block."""
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is kept for data.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        evict_kept_model()
        release_memory()
        earlier_children = set(multiprocessing.active_children())
        try:
            from vllm import LLM

            llm = LLM(**self._arguments)
        except RuntimeError as error:  # It comes from the engine's own process, which logs the cause.
            raise InputError(
                f"vLLM could not start {self._checkpoint.entry.model}: {first_line(error)}\n{self._advice()}"
            ) from None
        except Exception as error:  # vLLM's errors share no base class.
            cause = " ".join(str(error).split())[:600]
            raise InputError(f"vLLM cannot load {self._checkpoint.entry.model}: {cause}") from None
        try:
            yield llm
        finally:
            _shut_down(llm, set(multiprocessing.active_children()) - earlier_children)

    def _answer(self, batch: list[Request]) -> Iterator[Reply]:
        from vllm.lora.request import LoRARequest

        adapter = self._checkpoint.entry.adapter
        started_at = time.perf_counter()
        try:
            outputs = self._llm.generate(
                [{"prompt_token_ids": ids} for ids in _token_lists(batch)],
                [_sampling_params(request, self._end_ids) for request in batch],
                lora_request=LoRARequest("adapter", 1, adapter) if adapter else None,
                use_tqdm=False,
            )
        except Exception as error:
            longest = max(batch, key=lambda request: len(request.prompt))
            raise RunStopped(
                f"vLLM failed in the batch with {describe_request(longest)}: {first_line(error)}\n"
                f"{self._advice()}"
            ) from None
        latency_s = time.perf_counter() - started_at
        for request, output in zip(batch, outputs, strict=True):
            (completion,) = output.outputs
            tokens = list(completion.token_ids)
            finish = completion.finish_reason
            if finish not in ("stop", "length"):
                yield Reply(request, "", "error", latency_s, error=f"vLLM ended the reply with {finish!r}.")
                continue
            yield Reply(
                request,
                text=reply_text(self._tokenizer, request, tokens, self._end_ids),
                finish=finish,
                latency_s=latency_s,
                completion_tokens=len(tokens),
                token_ids=tokens,
                cached_tokens=output.num_cached_tokens,
            )

    def _advice(self) -> str:
        advice = out_of_memory_advice(
            self._estimate_memory, self._arguments["max_model_len"], MEMORY_REMEDIES
        )
        return f"If its log above says that memory ran out: {advice}"


def _shut_down(llm: Any, engines: Collection[Any]) -> None:
    """Stop vLLM, and wait for its engine processes and their workers to exit.

    vLLM kills them without waiting, so the next model would find their memory still taken.
    """
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = [
            worker for engine in engines for worker in psutil.Process(engine.pid).children(recursive=True)
        ]
    llm.llm_engine.engine_core.shutdown()
    for engine in engines:
        engine.join(EXIT_SECONDS)
    psutil.wait_procs(workers, EXIT_SECONDS)


def batches(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """Split the requests into batches. Their order is kept, so that vLLM computes a shared prefix only once."""
    batch: list[Request] = []
    unshared_tokens = 0
    previous_context = None
    for request in requests:
        context = request.prompt.context
        is_new_context = context is not previous_context
        if len(batch) >= BATCH_REQUESTS or (is_new_context and unshared_tokens >= BATCH_TOKENS):
            yield batch
            batch = []
            unshared_tokens = 0
        if previous_context is None:
            shared = 0
        else:
            shared = shared_length(previous_context, context) if is_new_context else len(context)
        unshared_tokens += len(request.prompt) - shared
        batch.append(request)
        previous_context = context
    if batch:
        yield batch


def _token_lists(batch: list[Request]) -> Iterator[list[int]]:
    """Yield each prompt's token ids as a list.

    Prompts with the same prefix share its int objects, which take four times the memory of the list itself.
    """
    context = None
    context_ids: list[int] = []
    for request in batch:
        if request.prompt.context is not context:
            context = request.prompt.context
            context_ids = context.tolist()
        yield context_ids + request.prompt.tail.tolist()


def _sampling_params(request: Request, end_ids: Collection[int]) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    return SamplingParams(
        **{"temperature": 0, **request.sampling.as_data()},
        seed=request.seed,
        max_tokens=request.max_tokens,
        stop=list(request.stop),
        stop_token_ids=sorted(end_ids),
        detokenize=bool(request.stop),
        skip_special_tokens=False,
        structured_outputs=StructuredOutputsParams(json=request.schema) if request.schema else None,
    )
