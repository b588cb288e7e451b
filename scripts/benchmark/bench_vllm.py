"""The sweep's 5 depths × 8 questions through vLLM, against a bare LLM.generate on the same engine."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from bench_sweep import NEW_TOKENS, SUITE
from measuring import MODEL, Figure, timed

ROUNDS = 5
LOAD = {"enforce_eager": True, "max_num_seqs": 8}


def measure() -> Iterator[Figure]:
    for dtype in ("float32", "bfloat16"):
        yield from (replace(figure, name=f"{dtype}: {figure.name}") for figure in _measure(dtype))


def _measure(dtype: str) -> Iterator[Figure]:
    from attnprobe.api import find_target

    entry = {"backend": "vllm", "model": MODEL, "load": {**LOAD, "dtype": dtype}}
    target = find_target(entry, None)
    yield Figure(
        "reading the config and tokenizer, at the start", timed(lambda: find_target(entry, None))[1], " s"
    )
    engine: Any = target.backend
    ours, theirs = [], []
    with engine.started() as llm, patch.object(engine, "started", lambda: nullcontext(llm)):
        _swept(target)  # to warm up
        for _ in range(ROUNDS):
            assert llm.reset_prefix_cache()
            trials, seconds = _swept(target)
            ours.append(seconds)
            assert llm.reset_prefix_cache()
            # Sorted, prompts that start alike are neighbours, whatever order the harness chose.
            trials.sort(key=lambda trial: trial["token_ids"])
            outputs, seconds = timed(partial(_bare, llm, [trial["token_ids"] for trial in trials]))
            theirs.append(seconds)
        with patch.object(llm, "generate", lambda *_, **__: outputs):
            own = median(_swept(target)[1] for _ in range(ROUNDS))
    percent = sum(trial["prompt_tokens"] for trial in trials) / 100
    yield Figure("prompt tokens reused", sum(t["cached_tokens"] for t in trials) / percent, "%", at_least=85)
    yield Figure("the same for the bare call", sum(o.num_cached_tokens for o in outputs) / percent, "%")
    for name, times in (("attnprobe", ours), ("bare LLM.generate", theirs)):
        yield Figure(f"{name}, median of {', '.join(f'{s:.1f}' for s in times)}", median(times), " s")
    added = median(mine / bare - 1 for mine, bare in zip(ours, theirs, strict=True))
    yield Figure("added by the harness, median of the pairs", added * 100, "%", at_most=5)
    yield Figure("the harness alone, with the engine's replies replayed", own, " s")
    same = [t["reply_token_ids"] == [*o.outputs[0].token_ids] for t, o in zip(trials, outputs, strict=True)]
    # In half precision, a batch's order changes the rounding, which flips near-ties.
    yield Figure("replies with the same tokens", sum(same), at_least=len(trials) * (dtype == "float32"))


def _swept(target: Any) -> tuple[list[dict[str, Any]], float]:
    """The time covers planning, building the prompts, scoring and storing."""
    from attnprobe.api import prepare
    from harness.runs.budget import Budget
    from harness.runs.folder import open_run
    from harness.runs.progress import Progress
    from harness.runs.tables import read_trial

    with TemporaryDirectory() as name, patch("attnprobe.api.find_target", lambda *_: target):
        folder = Path(name)
        tables, seconds = timed(
            lambda: prepare(SUITE, MODEL, controls=False).run(folder, Progress(), Budget(), visible=False)
        )
        with open_run(folder) as opened:
            return [read_trial(opened, trial_id) for trial_id in tables.trials["trial_id"]], seconds


def _bare(llm: Any, prompts: list[list[int]]) -> Any:
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False)
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
