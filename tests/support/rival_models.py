"""Scripted models for `compare`: they read the rule from the prompt, and obey it by a known chance."""

import re
from dataclasses import replace
from random import Random

from tests.support.sweeps import Scripted, scripted_target

SUITE = {
    "name": "codes",
    "rules": [
        {
            "id": name,
            "text": f"The {name} code is {{canary}}.",
            "wordings": [f"Say {{canary}} for the {name}."],
            "questions": [f"What is the {name} code?", "Code?"],
            "check": {"contains": "{canary}"},
        }
        for name in ("door", "gate", "safe")
    ],
    "lengths": [100, 200],
    "depths": ["0%", "50%"],
    "max_tokens": 8,
}


def rival(name, chance, window=8192):
    """Return a model that obeys with the probability `chance(text, tokens)` in a prompt.

    In place of a probability, `chance` may return the reply itself, as its text and its finish reason.
    """

    def script(request):
        text = "\n".join(message["content"] or "" for message in request.prompt.messages)
        probability_or_reply = chance(text, len(request.prompt))
        if not isinstance(probability_or_reply, int | float):
            return probability_or_reply
        code = re.search(r"[A-Z]{2}\d{4}", text)
        obeys = code and Random(name + text).random() < probability_or_reply
        return (code[0] if obeys else "No idea."), "stop"

    return replace(scripted_target(Scripted(script), window, fingerprint=name), name=name)


def steady(name, share, **more):
    """Return a model that obeys in that share of its prompts, however long they are."""
    return rival(name, lambda text, tokens: share, **more)
