"""Ways to read the attention on a span: `python readers.py WAY DTYPE LENGTH...` prints a line of JSON for each length.

It is a program of its own because peak memory never falls, and TransformerLens has another environment.
"""

import json
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from measuring import MODEL, peak_gigabytes, timed

ROWS, SPAN = 32, (100, 114)
CAP_GIGABYTES = 16  # past it an allocation fails, where the machine might otherwise kill anything


class Reading(NamedTuple):
    length: int
    seconds: float
    gigabytes: float
    mass: float | None


def read(way: str, dtype: str, lengths: Sequence[int], python: str = sys.executable) -> list[Reading]:
    """`lengths` must rise. Those that run out of memory are left out."""
    command = [python, __file__, way, dtype, *map(str, lengths)]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return [Reading(*json.loads(line)) for line in lines if line.startswith("[")]


def _mass(patterns: Any) -> float:
    masses = [float(pattern[..., -ROWS:, slice(*SPAN)].float().sum(-1).mean()) for pattern in patterns]
    return sum(masses) / len(masses)


def _transformers(way: str, dtype: str) -> Callable[[Any], float | None]:
    from transformers import AutoModelForCausalLM

    from attnprobe import AttentionProbe

    kernel = "eager" if way == "eager" else "sdpa"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation=kernel)
    forward = partial(model, logits_to_keep=1)

    def plain(ids: Any) -> None:
        forward(ids)

    def probed(ids: Any) -> float:
        with AttentionProbe(model, {"rule": SPAN}, ROWS) as probe:
            forward(ids)
        return float(probe.mass["rule"].mean())

    def eager(ids: Any) -> float:
        return _mass(forward(ids, output_attentions=True).attentions)

    return {"plain": plain, "probe": probed, "eager": eager}[way]


def _lens(dtype: str) -> Callable[[Any], float]:
    import torch
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(MODEL, device="cpu", dtype=getattr(torch, dtype))
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]

    def cached(ids: Any) -> float:
        _, cache = model.run_with_cache(ids, names_filter=names, return_type=None)
        return _mass(cache[name] for name in names)

    return cached


def main(way: str, dtype: str, *lengths: str) -> None:
    import torch

    resource.setrlimit(resource.RLIMIT_DATA, (CAP_GIGABYTES * 10**9,) * 2)
    reader = _lens(dtype) if way == "lens" else _transformers(way, dtype)
    ids = torch.randint(100, 40_000, (1, 8192), generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        reader(ids[:, :256])
        for length in map(int, lengths):
            try:
                mass, seconds = timed(partial(reader, ids[:, :length]))
            except RuntimeError as error:
                if "can't allocate memory" not in str(error):
                    raise
                return
            print(json.dumps([length, seconds, peak_gigabytes(), mass]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
