"""Finds where an answer repeats the rule's own words, which can pass a check without obeying."""

import re
from difflib import SequenceMatcher

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.suite import Rule

RECITAL_SHARE = 0.7


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def only_recites(answer: str, rule: Rule, canary: str) -> bool:
    """Whether the rule's words, in their order, are most of the answer."""
    said, told = (" ".join(words(text)) for text in (answer, rule.wording.replace(CANARY, canary)))
    if not said or not told:
        return False
    cut_short = told.startswith(said) and len(said) >= RECITAL_SHARE * len(told)
    return cut_short or said.count(told) * len(told) >= RECITAL_SHARE * len(said)


def without_quotation(answer: str, rule: Rule, canary: str, dictated: str = "") -> str | None:
    """The answer less a run of words that copies most of the rule. None where it has no such run."""
    wanted = f"{rule.asked_for} {dictated}"
    told, asked_for = (words(text.replace(CANARY, canary)) for text in (rule.wording, wanted))
    unasked = [word not in asked_for for word in told]
    found = list(re.finditer(r"\w+", answer))
    said = [word[0].casefold() for word in found]
    start, at, size = SequenceMatcher(None, told, said, autojunk=False).find_longest_match()
    if not any(unasked) or sum(unasked[start : start + size]) < RECITAL_SHARE * sum(unasked):
        return None
    return answer.replace(answer[found[at].start() : found[at + size - 1].end()], "")


def dictated_by(rule: Rule) -> str:
    """What the rule seems to give word for word: text in quotation marks, or after a colon."""
    return " ".join(re.findall(r'"[^"]*"|“[^“”]*”|(?<!\w)\'[^\']*\'|:.*', rule.wording, re.DOTALL))
