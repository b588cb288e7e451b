"""What to tell a user whose device has run out of memory."""

from collections.abc import Callable

from attnprobe_harness.backends.protocol import Request

Memory = Callable[[int], int | None]  # bytes, for a context of this many tokens

REMEDIES = {
    "transformers": "Free the device or give the process more GPUs, set load: {dtype: bfloat16} or a "
    "quantization_config, or take the longest lengths out of the suite.",
    "vllm": "Lower context_window, or under load set tensor_parallel_size, gpu_memory_utilization, "
    "max_num_seqs or quantization.",
}


def place(request: Request) -> str:
    return request.label or f"a prompt of {len(request.prompt):,} tokens"


def advice(backend: str, memory: Memory, tokens: int) -> str:
    needed = memory(tokens)
    estimate = (
        needed and f"Unquantised weights and a cache of {tokens:,} tokens take about {needed / 1e9:.1f} GB. "
    )
    return f"{estimate or ''}{REMEDIES[backend]}"
