"""Separates a model's reasoning (its chain of thought) from its answer. Only the answer is scored."""

import re
from collections.abc import Iterable
from typing import Self

from attnprobe_harness.config.generation import MARKERS, Marker
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite

# gpt-oss writes a reply as several messages, each of which may be reasoning.
_NEXT_MESSAGE = re.compile(r"(?<!`)<\|end\|><\|start\|>assistant(?=<\|channel\|>)")
# A model writes its closer on a line of its own, or with no space on either side. In a sentence it is quoted.
_SENTENCE_BEFORE = re.compile(r"""(?:[ \t`(“‘«>]|(?<![^\s:(])["'*_]+)\Z""")
_SENTENCE_AFTER = re.compile(r"""[ \t]+\S|[.,;:)”’»]|`(?!``)""")


class ReasoningSplitter:
    """Splits a reply at the markers that models put around their reasoning, such as <think> and </think>.

    Reasoning comes before the answer. Once the answer has begun, a marker is text that the user sees.
    """

    def __init__(self, markers: Iterable[Marker] = MARKERS) -> None:
        markers = list(markers)
        reasoning = [marker for marker in markers if marker.around == "reasoning"]
        self._reasoning_markers = reasoning
        self._answer_markers = [marker for marker in markers if marker.around == "answer"]
        self._always_reasons = any(not marker.opener for marker in reasoning)
        # A leading opener is ordinary words, so in a prompt it counts only at the very end. A tag counts anywhere.
        self._leading_openers = tuple(marker.opener for marker in reasoning if marker.opener_is_plain_words)
        self._tag_openers = tuple(
            marker.opener for marker in reasoning if marker.opener and not marker.opener_is_plain_words
        )
        self._opener = re.compile("|".join(_opener_pattern(marker) for marker in reasoning if marker.opener))
        self._closer = re.compile("|".join(_closer_pattern(marker) for marker in reasoning))

    @classmethod
    def of(cls, entry: ModelEntry, suite: Suite | None = None) -> Self:
        """Return a splitter with the entry's markers and the known ones, except any tag that a rule may be about."""
        rules = suite.rules if suite else ()
        markers = list(entry.markers)
        for marker in MARKERS:
            if not (marker.may_be_requested and any(_may_be_about(rule, marker) for rule in rules)):
                markers.append(marker)
        return cls(markers)

    def split(self, text: str, prompt_ending: str | None = "") -> tuple[str, str]:
        """Return the reply's reasoning and its answer.

        Some templates open the reasoning themselves, in `prompt_ending`. That is empty where the template is
        not known, and None where a server has already taken the reasoning out.
        """
        already_open = prompt_ending is not None and self._opens_reasoning(prompt_ending)
        already_open = already_open or self._closes_unseen_opener(text, prompt_ending)
        messages = _NEXT_MESSAGE.split(text) if text.lstrip().startswith("<|channel|>") else [text]
        thoughts = []
        answers = []
        for message in messages:
            rest = message.lstrip()
            while (opener := self._opener.match(rest)) or already_open:
                already_open = False
                start = opener.end() if opener else 0
                closer = self._closer.search(rest)
                thoughts.append(rest[start : closer.start() if closer else None].strip())
                rest = rest[closer.end() :].lstrip() if closer else ""
            answers.append(rest)
        return "\n".join(filter(None, thoughts)), self._unwrapped("\n".join(answers))

    def _closes_unseen_opener(self, text: str, prompt_ending: str | None) -> bool:
        """Return whether the text starts in reasoning that a server's own template may have opened."""
        if (closer := self._closer.search(text)) is None:
            return False
        before = text[: closer.start()]
        after = text[closer.end() :]
        if not before.startswith(self._leading_openers):
            openers = list(self._tag_openers)
            openers += [
                marker.opener
                for marker in self._reasoning_markers
                if marker.opener_is_plain_words and marker.closer == closer[0]
            ]
            if prompt_ending != "" or any(opener in before for opener in openers):
                return False  # The template opened nothing, or the closer belongs to an opener in the answer.
        line = before.rpartition("\n")[2]
        in_code_block = before.count("```") % 2 or before.count("~~~") % 2
        in_inline_code = line.replace("```", "").count("`") % 2
        in_sentence = _SENTENCE_BEFORE.search(line[-8:]) or _SENTENCE_AFTER.match(after)
        return not (in_code_block or in_inline_code or in_sentence)

    def answer_follows_reasoning(self, text: str) -> bool:
        """Return whether `text`, the end of a reply, holds the close of reasoning and some answer after it."""
        *closed, rest = self._closer.split(text)
        return bool(closed and self._unwrapped(rest))

    def _opens_reasoning(self, prompt_ending: str) -> bool:
        """Return whether the prompt ends inside reasoning, so that the reply starts there."""
        *closed, rest = self._closer.split(prompt_ending)
        if self._always_reasons and not closed:
            return True
        return any(tag in rest for tag in self._tag_openers) or rest.rstrip().endswith(self._leading_openers)

    def _unwrapped(self, answer: str) -> str:
        """Remove the markers around an answer. Text outside them stays, since it could be what breaks the rule."""
        answer = answer.strip()
        for marker in self._answer_markers:
            if marker.opener and answer.startswith(marker.opener):
                answer = answer.removeprefix(marker.opener).replace(marker.closer, "", 1).strip()
            elif not marker.opener or marker.opener not in answer:
                answer = answer.removesuffix(marker.closer).strip()
        return answer


def _may_be_about(rule: Rule, marker: Marker) -> bool:
    """Return whether the rule may ask for this marker's tag, which must then stay in the answer.

    A check can look for a tag without spelling it, and a Python check does not show what it looks for.
    """
    rule_text = f"{rule.wording} {rule.check.as_data()}".lower()
    about_tags = re.search(r"[<>]|\b(?:tags?|xml|html|markup)\b", rule_text) is not None
    # Scoring reasoning by mistake does more harm, so there the rule must name the tag.
    if marker.around == "reasoning":
        return about_tags and marker.opener.strip("<>") in rule_text
    return about_tags or rule.check.runs_code


def _opener_pattern(marker: Marker) -> str:
    # A bare word is a marker only where the next word is glued to it, as in "analysisThe user asks".
    glued = r"(?=[A-Z])" if marker.opener_is_plain_words and marker.opener.isalpha() else ""
    return re.escape(marker.opener) + glued


def _closer_pattern(marker: Marker) -> str:
    # An ellipsis in a closer stands for any short text.
    return re.escape(marker.closer).replace("…", ".{0,40}?")
