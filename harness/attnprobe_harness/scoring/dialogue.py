"""Takes out of a prompt's history what no user or agent wrote, for the checks on what came before a call.

A reminder of "Book only after the user says yes" holds a "yes", and must not pass for the user's.
"""

import re
from collections.abc import Callable, Sequence

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.logs.conversation import Message, last_user_index
from attnprobe_harness.parsing.quoting import quote_pattern

MIN_RULE_WORDS = 4  # A shorter rule, such as the list item "chargeback", may be a user's own words.


def without_additions(
    suite: Suite, rule: Rule, history: Callable[[], list[Message]], question: str, canary: str
) -> list[Message]:
    """Return the history without the fixes' examples and reminders, and without the words of the rule under test."""
    fixes = FixSet(suite.fixes)
    messages = _without_examples(history(), fixes.example_messages(suite.rules))
    # Filler or a reminder may share the last message.
    if question and messages and messages[-1]["role"] == "user":
        messages[-1] = {"role": "user", "content": question}
    elif (index := last_user_index(messages)) is not None:
        text = messages[index]["content"]
        reminded = {entry.rule for entry in suite.fixes if entry.remind is not None}
        for variant in (
            variant for other in suite.rules if other.id in reminded for variant in other.variants
        ):
            text = text.replace(f"{fixes.reworded(variant).wording.replace(CANARY, canary)}\n\n", "", 1)
        messages[index] = {"role": "user", "content": text}
    # A user who states the rule has not yet done what it asks for.
    wordings = (variant.wording.replace(CANARY, canary) for variant in rule.variants)
    own_words = re.compile(
        "|".join(quote_pattern(text) for text in wordings if len(text.split()) >= MIN_RULE_WORDS)
    )
    return [
        {**message, "content": own_words.sub("", message["content"]).strip()}
        if message["role"] == "user"
        else message
        for message in messages
    ]


def _without_examples(messages: Sequence[Message], examples: Sequence[Message]) -> list[Message]:
    texts = [message["content"] for message in examples]
    exchanges = set(zip(texts[::2], texts[1::2], strict=True))
    kept: list[Message] = []
    for message in messages:
        if kept and (kept[-1]["content"], message["content"]) in exchanges:
            kept.pop()
        else:
            kept.append(message)
    return kept
