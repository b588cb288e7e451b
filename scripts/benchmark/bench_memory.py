"""131,072 tokens on a small random model with a full and a sliding layer, in float32. One run each."""

from collections.abc import Iterator

import torch
from long_jobs import JOBS, least_gigabytes
from measuring import Figure, in_new_process, peak_gigabytes, timed
from transformers import AutoModelForCausalLM, Qwen3Config

LENGTH = 131_072
SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 224,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": LENGTH,
}
WINDOWED = {
    "use_sliding_window": True,
    "sliding_window": 4096,
    "layer_types": ["full_attention", "sliding_attention"],
}


def _cost(name: str) -> tuple[float, float, float]:
    # Under a window transformers builds the whole mask, 17 GB as booleans, so the plain pass has none.
    config = Qwen3Config(**SHAPE, **({} if name == "plain" else WINDOWED))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    JOBS[name](model, 1000)
    idle = peak_gigabytes()  # the libraries would hide a small model's growth
    seconds = timed(lambda: JOBS[name](model, LENGTH))[1]
    return seconds, peak_gigabytes() - idle, least_gigabytes(model, LENGTH)


def measure() -> Iterator[Figure]:
    seconds, plain, least = in_new_process(_cost, "plain")
    yield Figure(f"plain pass with no window, {seconds:.0f} s: memory added", plain, " GB")
    yield Figure("weights and one cache", least, " GB")
    for name in list(JOBS)[1:]:
        seconds, added, _ = in_new_process(_cost, name)
        yield Figure(f"{name}, {seconds:.0f} s, {added:.3f} GB", added / max(plain, least), "×", at_most=1.25)
