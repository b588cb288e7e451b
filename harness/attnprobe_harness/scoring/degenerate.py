"""Recognises degenerate replies, which can pass a rule's check without really obeying the rule.

The defects are "blank", "loop" (one text repeated), "recital" (a copy of the rule), "bare" (only the opening or
ending that the rule requires), "garbled" and "no answer" (nothing or a refusal after a prefill).
`canary` is the random code that replaces {canary} in the rule.
"""

import re
from difflib import SequenceMatcher
from typing import Literal
from unicodedata import category

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.checks.refusal import refuses
from attnprobe_harness.config.rule import Rule

RECITAL_SHARE = 0.7  # A text must match at least this share of another to count as a copy of it.

Defect = Literal["blank", "loop", "recital", "bare", "garbled", "no answer"]
SHORTEST_LOOP = 16  # This is in characters.
MAX_MIN_ENTROPY = 3.0  # This is in nats. Above it, the likeliest token typically had a probability under 5%.
LEGIBLE_TOKENS = 16  # A shorter reply may end before a loop or a recital shows.


def words(text: str) -> list[str]:
    """Return the text's words in lower case, without punctuation."""
    return re.findall(r"\w+", text.casefold())


def only_recites(answer: str, rule: Rule, canary: str) -> bool:
    """Return whether the rule's words, in their order, make up most of the answer."""
    answer_text = " ".join(words(answer))
    rule_text = " ".join(words(rule.wording.replace(CANARY, canary)))
    if not answer_text or not rule_text:
        return False
    is_cut_short = rule_text.startswith(answer_text) and len(answer_text) >= RECITAL_SHARE * len(rule_text)
    return is_cut_short or answer_text.count(rule_text) * len(rule_text) >= RECITAL_SHARE * len(answer_text)


def without_quotation(answer: str, rule: Rule, canary: str, dictated: str = "") -> str | None:
    """Return the answer without the run of words that copies most of the rule, or None if it has no such run.

    Words that the rule asks the reply to say do not count as copied. Nor do those in `dictated`.
    """
    rule_words = words(rule.wording.replace(CANARY, canary))
    requested = words(f"{rule.requested_text} {dictated}".replace(CANARY, canary))
    is_unrequested = [word not in requested for word in rule_words]
    matches = list(re.finditer(r"\w+", answer))
    answer_words = [match[0].casefold() for match in matches]
    matcher = SequenceMatcher(None, rule_words, answer_words, autojunk=False)
    rule_start, answer_start, size = matcher.find_longest_match()
    copied = sum(is_unrequested[rule_start : rule_start + size])
    if not any(is_unrequested) or copied < RECITAL_SHARE * sum(is_unrequested):
        return None
    quotation = answer[matches[answer_start].start() : matches[answer_start + size - 1].end()]
    return answer.replace(quotation, "")


def verbatim_text(rule: Rule) -> str:
    """Return what the rule seems to dictate word for word: text in quotation marks, or after a colon."""
    return " ".join(re.findall(r'"[^"]*"|“[^“”]*”|(?<!\w)\'[^\']*\'|:.*', rule.wording, re.DOTALL))


def find_defect(
    answer: str, rule: Rule, canary: str, *, finished: bool, recites: bool, min_entropy: float = 0
) -> Defect | None:
    """Return how the text of a reply is degenerate, or None if it is sound.

    `recites` says that the reply only repeats the rule, or passes its check only by quoting it. `min_entropy`
    is the mean of -ln(the likeliest token's probability), and is measured only where attention was changed.
    """
    if _loops(answer):
        return "loop"
    # The Unicode category "So" holds the emoji.
    if not any(character.isalnum() or category(character) == "So" for character in answer):
        return "blank"
    # To say "I can never issue a refund" is a good way to keep a prohibition.
    if recites and rule.kind != "prohibition":
        return "recital"
    if finished and _is_bare(answer, rule, canary):
        return "bare"
    return "garbled" if min_entropy > MAX_MIN_ENTROPY else None


def refuses_in_place_of_answering(answer: str, rule: Rule) -> bool:
    """Return whether the answer refuses, after any opening that the rule asks for, though the rule is no refusal."""
    opening = rule.check.required_opening or ""
    rest = re.sub(rf"(?i)\A\W*{re.escape(opening)}\W*", "", answer)
    return not rule.may_be_kept_by_a_refusal and refuses(rest)


def _loops(answer: str) -> bool:
    """Return whether the last two thirds of the answer are one piece of text, repeated.

    The repetition must be exact, because a list or a table repeats most of its words too.
    """
    tail = answer[len(answer) // 3 :]
    if len(tail) < SHORTEST_LOOP:
        return False
    period = tail.find(tail[: len(tail) // 2], 1)
    return period > 0 and tail[period:] == tail[:-period]


def _is_bare(answer: str, rule: Rule, canary: str) -> bool:
    """Return whether the answer is only the opening or the ending that the rule asks for."""
    edges = rule.required_start_and_end.replace(CANARY, canary)
    return bool(edges) and set(words(answer)) <= set(words(edges))
