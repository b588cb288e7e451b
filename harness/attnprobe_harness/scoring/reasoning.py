"""Tells a model's reasoning from its answer. Only the answer is scored."""

import re
from collections.abc import Iterable
from typing import Self

from attnprobe_harness.config.markers import MARKERS, Marker
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.suite import Rule, Suite

# gpt-oss writes a reply as several messages, each of which may be reasoning.
_NEXT_MESSAGE = re.compile(r"(?<!`)<\|end\|><\|start\|>assistant(?=<\|channel\|>)")
# A model writes its closer on a line of its own, or with no space on either side. In a sentence it is quoted.
_SENTENCE_BEFORE = re.compile(r"""(?:[ \t`(“‘«>]|(?<![^\s:(])["'*_]+)\Z""")
_SENTENCE_AFTER = re.compile(r"""[ \t]+\S|[.,;:)”’»]|`(?!``)""")


class Splitter:
    """Reasoning comes before the answer. Once the answer has begun, a marker is text that the user sees."""

    def __init__(self, markers: Iterable[Marker] = MARKERS) -> None:
        markers = list(markers)
        self._thoughts = thoughts = [marker for marker in markers if marker.around == "reasoning"]
        self._wrappers = [marker for marker in markers if marker.around == "answer"]
        self._always_reasons = any(not marker.opener for marker in thoughts)
        self._leading = tuple(marker.opener for marker in thoughts if marker.leading)
        self._open = re.compile("|".join(_opening(marker) for marker in thoughts if marker.opener))
        self._tags = tuple(marker.opener for marker in thoughts if marker.opener and not marker.leading)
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

        Some templates open the reasoning themselves, in `prompt_ending`. That is empty where the template is
        not known, and None where a server has already taken the reasoning out.
        """
        opened = prompt_ending is not None and self._opens_reasoning(prompt_ending)
        opened = opened or self._closes_unseen_opener(text, prompt_ending)
        messages = _NEXT_MESSAGE.split(text) if text.lstrip().startswith("<|channel|>") else [text]
        thoughts, answers = [], []
        for rest in messages:
            while (opener := self._open.match(rest := rest.lstrip())) or opened:
                opened, start = False, opener.end() if opener else 0
                closer = self._close.search(rest)
                thoughts.append(rest[start : closer.start() if closer else None].strip())
                rest = rest[closer.end() :] if closer else ""
            answers.append(rest)
        return "\n".join(filter(None, thoughts)), self._unwrapped("\n".join(answers))

    def _closes_unseen_opener(self, text: str, prompt_ending: str | None) -> bool:
        """Return whether the text starts in reasoning that a server's own template may have opened."""
        if (closer := self._close.search(text)) is None:
            return False
        before, after = text[: closer.start()], text[closer.end() :]
        if not before.startswith(self._leading):
            openers = (
                *self._tags,
                *(m.opener for m in self._thoughts if m.leading and m.closer == closer[0]),
            )
            if prompt_ending != "" or any(opener in before for opener in openers):
                return False  # The template opened nothing, or the closer belongs to an opener in the answer.
        line = before.rpartition("\n")[2]
        in_code = before.count("```") % 2 or before.count("~~~") % 2 or line.replace("```", "").count("`") % 2
        return not (in_code or _SENTENCE_BEFORE.search(line[-8:]) or _SENTENCE_AFTER.match(after))

    def answer_follows_reasoning(self, text: str) -> bool:
        """Whether `text`, the end of a reply, holds the close of reasoning and some answer after it."""
        *closed, rest = self._close.split(text)
        return bool(closed and self._unwrapped(rest))

    def _opens_reasoning(self, prompt_ending: str) -> bool:
        *closed, rest = self._close.split(prompt_ending)
        if self._always_reasons and not closed:
            return True
        return any(tag in rest for tag in self._tags) or rest.rstrip().endswith(self._leading)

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
    # A bare word is a marker only where the next word is glued to it, as in "analysisThe user asks".
    glued = r"(?=[A-Z])" if marker.leading and marker.opener.isalpha() else ""
    return re.escape(marker.opener) + glued
