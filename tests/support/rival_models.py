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
    """`chance` takes the prompt's text and its tokens, and gives a number, or a reply as it is to be."""

    def script(request):
        text = "\n".join(message["content"] or "" for message in request.prompt.messages)
        if not isinstance(own := chance(text, len(request.prompt)), int | float):
            return own
        code = re.search(r"[A-Z]{2}\d{4}", text)
        return code[0] if code and Random(name + text).random() < own else "No idea.", "stop"

    return replace(scripted_target(Scripted(script), window, fingerprint=name), name=name)


def steady(name, share, **more):
    return rival(name, lambda text, tokens: share, **more)
