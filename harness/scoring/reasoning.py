"""Tells a model's reasoning from its answer. Only the answer is scored."""

from __future__ import annotations

import re

_TAGS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>", "<channel|>"),
]
# In GPT-OSS's format, everything up to the final channel's header is reasoning.
_CHANNEL, _FINAL_CHANNEL = r"<\|channel\|>", r"<\|channel\|>final.{0,40}?<\|message\|>"
_OPEN = re.compile("|".join([*(re.escape(opener) for opener, _ in _TAGS), _CHANNEL]))
_CLOSE = re.compile("|".join([*(re.escape(closer) for _, closer in _TAGS), _FINAL_CHANNEL]))


def split_reasoning(text: str, prompt_ending: str = "") -> tuple[str, str]:
    """The reasoning and the answer. Some templates open the reasoning themselves, in `prompt_ending`."""
    thoughts, answer = [], ""
    *closed, rest = _CLOSE.split(text)
    for index, piece in enumerate(closed):
        parts = _OPEN.split(piece, maxsplit=1)
        if len(parts) == 1 and index > 0:
            answer += piece
        else:
            answer += "".join(parts[:-1])
            thoughts.append(parts[-1])
    if not closed and _OPEN.search(_CLOSE.split(prompt_ending)[-1]):
        return rest.strip(), ""
    visible, *unfinished = _OPEN.split(rest, maxsplit=1)
    return "\n".join(thought.strip() for thought in thoughts + unfinished).strip(), (answer + visible).strip()


def answer_follows_reasoning(text: str) -> bool:
    """Whether `text`, the end of a reply, holds the close of reasoning and something after it."""
    *closed, rest = _CLOSE.split(text)
    return bool(closed and rest.strip())
