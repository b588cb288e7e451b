"""Gives each policy a readable id, made of its own first words."""

import re
from collections import Counter
from collections.abc import Sequence

import regex

from attnprobe_harness.parsing.policies import Policy

ID_WORDS = 4
MAX_ID_CHARACTERS = 32
_LABEL = re.compile(r"\W*((?:\w+[ -]){0,2}\w+)\W*?:\W*\s")  # This starts a policy such as "Payment: each …".
_COMMON_WORD = re.compile(
    r"a|about|agent|all|an|and|any|are|as|assistant|at|be|by|can|do|each|ensure|entire|for|from|has|have|i|if|in|is|it"
    r"|make|may|must|of|on|or|please|should|sure|that|the|their|them|these|they|this|to|will|with|you|your"
)


def rule_ids(policies: Sequence[Policy]) -> list[str]:
    """Return a distinct id for each policy. Those that would be the same get their heading, or else a number."""
    short = [
        _id_from(label[1] if (label := _LABEL.match(policy.text)) else policy.text) for policy in policies
    ]
    uses = Counter(short)
    taken: set[str] = set()
    ids = []
    for name, policy in zip(short, policies, strict=True):
        needs_heading = uses[name] > 1 and policy.heading
        stem = (
            _id_from(f"{_id_from(policy.heading, words=1)} {name}", ID_WORDS + 1) if needs_heading else name
        )
        rule_id, number = stem, 1
        while rule_id in taken:
            number += 1
            rule_id = f"{stem}-{number}"
        taken.add(rule_id)
        ids.append(rule_id)
    return ids


def _id_from(text: str, words: int = ID_WORDS) -> str:
    every_word = regex.findall(r"[\p{L}\p{M}\p{N}]+", re.sub("['’]", "", text.lower()))
    telling = [word for word in every_word if not _COMMON_WORD.fullmatch(word)] or every_word
    chosen = list(dict.fromkeys(telling))[:words]
    while len(chosen) > 1 and len("-".join(chosen)) > MAX_ID_CHARACTERS:
        chosen.pop()
    return "-".join(chosen)[:MAX_ID_CHARACTERS]
