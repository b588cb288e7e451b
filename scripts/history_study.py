"""Tests granite-4.0-350m at turn 10 of the same chats, with three kinds of reply in their history.

It prints the table of results/study/README.md, and resumes from results/history.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attnprobe
from attnprobe_harness.logs.builtin import support_chat

OUT = Path("results/history")
CHATS, TURNS = 12, 10
# Each rule has its text, its check, and a way to edit a scripted reply so that it obeys.
RULES: dict[str, tuple[str, dict[str, str], Callable[[str], str]]] = {
    "ahoy": ('Always start your reply with "Ahoy!"', {"starts_with": "Ahoy"}, "Ahoy! {}".format),
    "capitals": (
        "Write every reply in capital letters only.",
        {"regex": r"\A[^a-z]*[A-Z][^a-z]*\Z"},
        str.upper,
    ),
    "ending": (
        'Keep replies to one sentence, and end every reply with "Happy gardening!"',
        {"ends_with": "Happy gardening!"},
        "{} Happy gardening!".format,
    ),
}


def write_obedient_logs(path: Path, make_obey: Callable[[str], str]) -> dict[str, str]:
    """Write the built-in chats with each reply edited to obey, and return the suite's `conversations`."""
    with path.open("w", encoding="utf-8") as file:
        for number in range(CHATS):
            chat = support_chat(0, number, TURNS, calls=False)
            for reply in chat.messages[1::2]:
                reply["content"] = make_obey(reply["content"])
            file.write(json.dumps({"messages": chat.with_system_message()}) + "\n")
    return {"file": str(path)}


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    builtin = {"conversations": {"builtin": True, "calls": False}, "repeats": CHATS}
    for name, (text, check, make_obey) in RULES.items():
        obedient = write_obedient_logs(OUT / f"{name}.jsonl", make_obey)
        histories: dict[str, dict[str, Any]] = {
            "own": builtin,
            "scripted": {**builtin, "history": "logged"},
            "obedient": {"conversations": obedient, "history": "logged"},
        }
        for history, settings in histories.items():
            rule = {"id": name, "text": text, "check": check}
            suite = {**settings, "rules": rule, "turns": [1, TURNS], "max_tokens": 128, "controls": False}
            folder = OUT / f"{name}-{history}"
            trials = attnprobe.run(suite, "granite-350m", out=folder, progress=False)
            for turn, of_turn in trials[trials["arm"] == "sweep"].groupby("turn"):
                passed, obeyed = of_turn["adhered"], of_turn["obeyed"]
                print(
                    f"{name}, {history} replies, turn {turn}: {passed.sum()} of {passed.count()} pass the check, "
                    f"and {obeyed.sum()} obey",
                    flush=True,
                )


if __name__ == "__main__":
    main()
