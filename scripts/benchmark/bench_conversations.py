"""Conversations: the tokens that a replay computes, and `-m logged` from its start to its report. One run each."""

import json
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import MODEL, Figure, in_new_process, timed

RULE = {
    "id": "refunds",
    "quote": "Never issue a refund without a manager's approval.",
    "check": {"not": {"calls": "issue_refund"}},
}
# Replies in all, and turns in a conversation.
SHAPES = ((25_000, 10), (100_000, 10), (100_000, 1), (100_000, 10_000))


def _replayed_share() -> float:
    from torch.nn import Embedding
    from torch.nn.modules.module import register_module_forward_pre_hook

    from attnprobe.api.sweep import prepare, run_sweep
    from attnprobe_harness.runs.budget import Budget
    from attnprobe_harness.runs.progress import Progress

    suite = {"conversations": "builtin", "history": "logged", "repeats": 1, "rules": [RULE], "max_tokens": 1}
    sweep, embedded = prepare(suite, MODEL, controls=False), []
    hook = register_module_forward_pre_hook(
        lambda module, inputs: embedded.append(inputs[0].numel()) if isinstance(module, Embedding) else None
    )
    with hook, TemporaryDirectory() as folder:
        trials = run_sweep(sweep, Path(folder), Progress(), Budget(), visible=False).trials
    return float(sum(embedded) / trials["prompt_tokens"].max())


def _write_logs(path: Path, replies: int, turns: int) -> None:
    from attnprobe_harness.logs.builtin import support_chat

    with path.open("w", encoding="utf-8") as file:
        number = 0
        while replies > 0:
            chat = support_chat(0, number := number + 1, turns)
            chat.messages[0]["content"] += (
                f" This is ticket {number}."  # so that no chat is a copy of another
            )
            replies -= sum(message["role"] == "assistant" for message in chat.messages)
            file.write(json.dumps({"messages": chat.with_system_message()}) + "\n")


def _score(folder: str) -> tuple[float, float]:
    command = [sys.executable, "-m", "attnprobe", "run", "suite.yaml", "-m", "logged", "--out", "run"]
    _, seconds = timed(lambda: subprocess.run(command, cwd=folder, capture_output=True, check=True))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure() -> Iterator[Figure]:
    yield Figure(
        "30 turns replayed, tokens computed over one pass", in_new_process(_replayed_share), "×", at_most=1.2
    )
    for replies, turns in SHAPES:
        with TemporaryDirectory() as folder:
            _write_logs(logs := Path(folder, "logs.jsonl"), replies, turns)
            Path(folder, "suite.yaml").write_text(
                json.dumps({"conversations": {"file": logs.name}, "rules": [RULE]})
            )
            seconds, gigabytes = in_new_process(_score, folder)
            yield Figure(
                f"{replies:,} replies in chats of {turns:,} turns, logs", logs.stat().st_size / 1e6, " MB"
            )
            yield Figure("time", seconds, " s", at_most=120)
            yield Figure("peak memory", gigabytes, " GB", at_most=1)
            yield Figure("run.sqlite", Path(folder, "run/run.sqlite").stat().st_size / 1e6, " MB")
