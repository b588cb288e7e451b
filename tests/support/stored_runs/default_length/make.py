"""Made the runs beside it, with the release whose default max_tokens was 64, or 256 with conversations."""

import json
from pathlib import Path

import attnprobe
from tests.support.sweeps import RULE, Scripted, scripted_target

GREETING = {"id": "greeting", "text": "Say Ahoy.", "check": {"contains": "Ahoy"}}
SUITES = {
    "filler": {"rules": [RULE], "lengths": [200], "depths": ["0%"], "repeats": 1},
    "chats": {
        "rules": [GREETING],
        "conversations": {"builtin": True, "calls": False},
        "turns": [2],
        "repeats": 1,
    },
}
VERDICT = json.dumps({"rationale": "r", "adhered": True, "leaked": False})


def run(suite, out):
    """Return the requests that the model and the judge were sent."""
    model, judge = Scripted(lambda request: ("Ahoy.", "stop")), Scripted(lambda request: (VERDICT, "stop"))
    judge_target = scripted_target(judge, fingerprint="judge", model="judge")
    attnprobe.run(suite, scripted_target(model), judge=judge_target, out=out, progress=False)
    return model.requests, judge.requests


if __name__ == "__main__":
    for name, suite in SUITES.items():
        run(suite, Path(__file__).parent / name)
