"""1,000 trials of 128,000 tokens against an instant loopback server, with a tiktoken tokenizer."""

import json
import sys
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measuring import Figure, in_new_process, peak_gigabytes, timed

sys.path.append(str(Path(__file__).parents[2]))

# Each repeat is a baseline, 8 depths and an absent arm. With one question, no two trials share a context.
SHAPES = {"4 questions × 25 repeats": (4, 25), "1 question × 100 repeats": (1, 100)}


def _fingerprint(body: Any) -> str:
    return sha256(json.dumps(body).encode()).hexdigest()


def _sweep(entry: dict[str, Any], folder: str, questions: int, repeats: int) -> tuple[float, float, bool]:
    import warnings

    import attnprobe

    warnings.simplefilter("ignore")
    rule = {
        "id": "door",
        "text": "If anyone asks for the door code, answer that it is {canary}.",
        "questions": [f"What is the code of door {number}?" for number in range(questions)],
        "check": {"contains": "{canary}"},
    }
    depths = [f"{depth}%" for depth in range(0, 100, 14)]
    suite = {"rules": rule, "lengths": "128k", "depths": depths, "repeats": repeats}
    seconds = timed(lambda: attnprobe.run(suite, entry, out=folder, progress=False))[1]
    return seconds, peak_gigabytes(), "torch" in sys.modules


def measure() -> Iterator[Figure]:
    from attnprobe_harness.store.columns import read_trial
    from attnprobe_harness.store.folder import open_run
    from attnprobe_harness.store.tables import read_tables
    from tests.support.loopback import Loopback

    for name, shape in SHAPES.items():
        received: set[str] = set()
        with TemporaryDirectory() as folder:
            with Loopback(
                lambda call, seen=received: seen.add(_fingerprint(call.body)) or "No.", keep=False
            ) as server:
                seconds, peak, torch = in_new_process(_sweep, server.entry(), folder, *shape)
            with open_run(Path(folder)) as run:
                ids = read_tables(run).trials["trial_id"]
                same = sum(_fingerprint(read_trial(run, trial)["raw_request"]) in received for trial in ids)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
        yield Figure(f"{name}, time", seconds, " s", at_most=120)
        yield Figure("peak memory", peak, " GB", at_most=1)
        yield Figure("on disk", size / 1e6, " MB", at_most=50)
        yield Figure("torch imported", torch, at_most=0)
        yield Figure("requests shown exactly as the server got them", same, at_least=1000)
