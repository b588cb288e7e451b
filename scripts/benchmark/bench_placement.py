"""Building one prompt of 200,000 tokens from nothing: filler, exact placement and token ids."""

from collections.abc import Iterator
from statistics import median

from measuring import MODEL, Figure, in_new_process, timed

LENGTH = 200_000


def _seconds() -> float:
    from attnprobe.api.sweep import prepare
    from attnprobe_harness.contexts.requests import build_requests

    rule = {"id": "r", "text": "Say {canary}.", "questions": "What now?", "check": {"contains": "{canary}"}}
    suite = {"rules": rule, "lengths": LENGTH, "depths": "50%", "repeats": 1}
    plan = prepare(suite, {"model": MODEL, "context_window": 2 * LENGTH}).plan
    case = next(case for case in plan.cases if case.arm == "sweep")
    (_, request), seconds = timed(lambda: next(build_requests(plan.source, plan.settings, [case])))
    assert len(request.prompt) == LENGTH
    return seconds


def measure() -> Iterator[Figure]:
    yield Figure("median of 3", median(in_new_process(_seconds) for _ in range(3)), " s", at_most=2)
