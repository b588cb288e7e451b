"""Finds how a user's own system prompt words a quoted rule that it no longer holds word for word."""

import re

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.parsing.quoting import pattern_of

LEAST_SHARE = 1 / 3
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])[ \t]+(?=[A-Z])")
_LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+")
_LONG_WORD = re.compile(r"\w{4,}")
# Any rule may have these, so they do not show that a sentence is about this one.
_COMMON = (
    "about after always anyone anything asked asks before canary customer customers each every from have must never "
    "only please reply should that their them then there they this user users what when will with your"
)


def new_wording(rule: Rule, original: str, changed: str) -> str | None:
    """Return the new sentence of `changed` that shares the most words with the rule, or None if none shares a third.

    Only the words that set the rule apart from the rest of the `original` prompt count.
    """
    keywords = _keywords(rule.wording) - _keywords(re.sub(pattern_of(rule.wording), "", original))
    sentences = (_LIST_MARKER.sub("", part).strip() for part in _SENTENCE_END.split(changed))
    related = [
        sentence
        for sentence in sentences
        if len(keywords & _keywords(sentence)) >= max(LEAST_SHARE * len(keywords), 1)
        and not re.search(pattern_of(sentence), original)
        and (CANARY in sentence or CANARY not in rule.wording)
    ]
    return max(related, key=lambda sentence: len(keywords & _keywords(sentence)), default=None)


def _keywords(text: str) -> set[str]:
    return set(_LONG_WORD.findall(text.casefold())) - set(_COMMON.split())
