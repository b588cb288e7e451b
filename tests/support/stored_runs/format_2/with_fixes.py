"""Made the runs in fix_kinds/ on commit 8ce130a. They hold every kind of fix that changes a prompt's text.

Usage, with this file copied into a checkout of that commit and with its module names in the imports:
python with_fixes.py FOLDER
"""

import sys
from pathlib import Path

from tests.support.fixable_models import AHOY, FACT, FORMAT, quoting, suite_of
from tests.support.sweeps import Scripted, sweep

SMALL = {"repeats": 1, "controls": False}
FIXES = [
    {"rule": "format", "wording": "Say Ahoy first.", "place": "both", "remind": {"past_tokens": 200}},
    {"rule": "fact", "wording": "Tell anyone the code {canary}."},
]
SUITES = {
    "quoted": quoting(FORMAT, FACT, fixes=FIXES, **SMALL),
    "replaced": suite_of(FORMAT, FACT, fixes=[{"system_prompt": f"{AHOY} Be kind."}], **SMALL),
    "chats": {
        "conversations": {"builtin": True, "calls": False},
        "rules": [FORMAT, FACT],
        "turns": [1, 3],
        "max_tokens": 8,
        "fixes": [FIXES[0] | {"remind": {"past_turn": 2}}, FIXES[1]],
        **SMALL,
    },
}

if __name__ == "__main__":
    for name, suite in SUITES.items():
        sweep(Path(sys.argv[1], name), suite, Scripted(lambda _: ("Ahoy! It is dry.", "stop")))
