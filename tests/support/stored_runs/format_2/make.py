"""Made the runs beside it, and exports.json, on commit 8ce130a.

Usage, with this file copied into a checkout of that commit: python -m tests.runs.format_2.make FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import attnprobe
from tests.support.chats import chat_of, chat_suite
from tests.support.fixable_models import AHOY, model, suite_of
from tests.support.stored_runs.format_1.whole import contents

NAMES = ("logged", "adaptive", "fixed")
SUITE = suite_of(max_tokens=16)


def forgetful():
    def reply(seen):
        obeys = AHOY in seen.system and (seen.reminded() or not seen.long)
        return "Ahoy! It is dry." if obeys else "It is dry."

    return model(reply)


def make(folder):
    records = [chat_of(number, 2, refunds_at=[2] * (number == 0), words=1) for number in range(10)]
    attnprobe.run(
        chat_suite(Path(), records) | {"conversations": {"file": "logs.jsonl"}},
        "logged",
        out=folder / "logged",
    )
    attnprobe.run(SUITE, forgetful(), out=folder / "adaptive", adaptive=True)
    attnprobe.run(SUITE, forgetful(), out=folder / "fixed")
    attnprobe.fix(folder / "fixed", forgetful())
    shutil.rmtree(folder / "fixed/fix/runs")
    for file in list(folder.glob("*/**/*")):
        if file.is_file() and file.name not in ("run.sqlite", "fix.json"):
            file.unlink()
    (folder / "exports.json").write_text(
        json.dumps({name: contents(folder / name) for name in NAMES}, indent=0)
    )


if __name__ == "__main__":
    make(Path(sys.argv[1]))
