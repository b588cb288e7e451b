"""Tells a model's reasoning from its answer. Only the answer is scored."""

import re
from collections.abc import Iterable
from typing import Self

from attnprobe_harness.spec.markers import MARKERS, Marker
from attnprobe_harness.spec.models import ModelEntry
from attnprobe_harness.spec.suite import Rule, Suite


class Splitter:
    def __init__(self, markers: Iterable[Marker] = MARKERS) -> None:
        markers = list(markers)
        thoughts = [marker for marker in markers if marker.around == "reasoning"]
        self._wrappers = [marker for marker in markers if marker.around == "answer"]
        self._always_reasons = any(not marker.opener for marker in thoughts)
        self._leading = tuple(marker.opener for marker in thoughts if marker.leading)
        self._open = re.compile("|".join(_opening(marker) for marker in thoughts if marker.opener))
        self._close = re.compile(
            "|".join(re.escape(marker.closer).replace("…", ".{0,40}?") for marker in thoughts)
        )

    @classmethod
    def of(cls, entry: ModelEntry, suite: Suite | None = None) -> Self:
        """With the entry's own markers, and without a tag that the suite's rules are about."""
        rules = suite.rules if suite else ()
        known = (m for m in MARKERS if not (m.askable and any(_may_be_about(rule, m) for rule in rules)))
        return cls([*entry.markers, *known])

    def split(self, text: str, prompt_ending: str | None = "") -> tuple[str, str]:
        """The reasoning and the answer.

        Some templates open the reasoning themselves, in `prompt_ending`. That is None where a server has
        already taken the reasoning out.
        """
        thoughts, answer = [], ""
        *closed, rest = self._close.split(text)
        for index, piece in enumerate(closed):
            parts = self._open.split(piece, maxsplit=1)
            if len(parts) == 1 and index > 0:
                answer += piece
            else:
                answer += "".join(parts[:-1])
                thoughts.append(parts[-1])
        if not closed and prompt_ending is not None and self._opens_reasoning(prompt_ending):
            return rest.strip(), ""
        visible, *unfinished = self._open.split(rest, maxsplit=1)
        reasoning = "\n".join(thought.strip() for thought in thoughts + unfinished)
        return reasoning.strip(), self._unwrapped(answer + visible)

    def answer_follows_reasoning(self, text: str) -> bool:
        """Whether `text`, the end of a reply, holds the close of reasoning and some answer after it."""
        *closed, rest = self._close.split(text)
        return bool(closed and self._unwrapped(rest))

    def _opens_reasoning(self, prompt_ending: str) -> bool:
        *closed, rest = self._close.split(prompt_ending)
        if self._always_reasons and not closed:
            return True
        return bool(self._open.search(rest)) or rest.rstrip().endswith(self._leading)

    def _unwrapped(self, answer: str) -> str:
        """Only the marks go. Text outside them stays, since it could be what breaks the rule."""
        answer = answer.strip()
        for marker in self._wrappers:
            if marker.opener and answer.startswith(marker.opener):
                answer = answer.removeprefix(marker.opener).replace(marker.closer, "", 1).strip()
            elif not marker.opener or marker.opener not in answer:
                answer = answer.removesuffix(marker.closer).strip()
        return answer


def _may_be_about(rule: Rule, marker: Marker) -> bool:
    """A check can look for a tag without spelling it, and a Python check does not show what it looks for."""
    said = f"{rule.wording} {rule.check.as_data()}".lower()
    about_tags = re.search(r"[<>]|\b(?:tags?|xml|html|markup)\b", said) is not None
    if marker.around == "reasoning":  # which is too harmful to score on a mere doubt
        return about_tags and marker.opener.strip("<>") in said
    return about_tags or rule.check.runs_code


def _opening(marker: Marker) -> str:
    if not marker.leading:
        return re.escape(marker.opener)
    # A bare word is a marker only where the next word is glued to it, as in "analysisThe user asks".
    glued = r"(?=[A-Z])" if marker.opener.isalpha() else ""
    return rf"\A\s*{re.escape(marker.opener)}{glued}"
