"""The probe (32 rows) against a plain forward pass: 8,000 tokens, medians of 3 alternating runs."""

from collections.abc import Iterator
from contextlib import nullcontext
from statistics import median

from measuring import MODEL, Figure, in_new_process, peak_gigabytes, timed

LENGTH = 8000


def _one_pass(dtype: str, probed: bool) -> tuple[float, float]:
    import torch
    from transformers import AutoModelForCausalLM

    from attnprobe import AttentionProbe

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa")
    ids = torch.randint(100, 40_000, (1, LENGTH), generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    def forward() -> None:
        with AttentionProbe(model, {"rule": (4000, 4014)}, rows=32) if probed else nullcontext() as probe:
            model(ids, logits_to_keep=1)
        assert probe is None or probe.mass["rule"].shape[-1] == 32

    with torch.inference_mode():
        model(ids[:, :256], logits_to_keep=1)
    return timed(forward)[1], peak_gigabytes()


def measure() -> Iterator[Figure]:
    from attnprobe.engines.hardware import has_bfloat16

    for dtype in ("float32", "bfloat16") if has_bfloat16("cpu") else ("float32",):
        rounds = [[in_new_process(_one_pass, dtype, probed) for probed in (False, True)] for _ in range(3)]
        for index, (what, unit, limit) in enumerate((("time", " s", 1.10), ("peak memory", " GB", 1.15))):
            plain, probed = (median(both[kind][index] for both in rounds) for kind in (0, 1))
            yield Figure(f"{dtype}, plain {what}", plain, unit)
            yield Figure(f"{dtype}, probe's {what}", probed / plain, "×", at_most=limit)
