"""Keeps the text of a user's logs out of the fix's folder, which is meant to be committed."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import groupby

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.prompts.system_prompt import VARYING_MARK
from attnprobe_harness.scoring.degenerate import words

FEWEST_SHARING = 12  # A line that fewer conversations have may be one customer's.
COPIED_WORDS = (
    7  # So many words in a row are taken for a copy. Fewer may be a phrase that anyone would write.
)


def shared_system_prompt(
    prompt: str, alike: Collection[str], logged: Counter[str], rules: Sequence[Rule]
) -> str:
    """Return the prompt with a mark in place of each line that may be about one customer, but for the rules in it.

    A line is kept if every prompt that is `alike` has it, and so do many of the `logged` conversations, or all.
    """
    lines = {other: set(other.splitlines()) for other in logged}
    enough = min(FEWEST_SHARING, logged.total())

    def is_shared(line: str) -> bool:
        if not all(line in lines[other] for other in alike):
            return False
        return sum(count for other, count in logged.items() if line in lines[other]) >= enough

    is_kept = []
    for line in prompt.splitlines(keepends=True):
        text = line.splitlines()[0]
        is_kept += [not text.strip() or is_shared(text)] * len(text) + [True] * (len(line) - len(text))
    for match in (match for rule in rules for match in rule.matches_in(prompt)):
        is_kept[match.start() : match.end()] = [True] * len(match[0])
    pieces = []
    for kept, group in groupby(zip(prompt, is_kept, strict=True), key=lambda pair: pair[1]):
        text = "".join(character for character, _ in group)
        pieces.append(text.replace(text.strip(), VARYING_MARK) if text.strip() and not kept else text)
    return "".join(pieces)


def identifiers_in(text: str) -> set[str]:
    """Return the words that may name someone or something: those with a digit or an @, and capitals in mid-sentence."""
    return {word for found in re.findall(r"(?<=[a-z,] )[A-Z]\w+|\S*[\d@]\S*", text) for word in words(found)}


class CustomerText:
    """What the users and the tools say in the logs."""

    def __init__(self, conversations: Iterable[Conversation], public: str) -> None:
        """`public` is text that the fix's folder holds anyway, such as the rules, which a user may have stated."""
        self._conversations = conversations
        self._public = " ".join(words(public))

    def is_copied_in(self, text: str) -> bool:
        """Return whether the text has a run of words from the logs."""
        tokens = words(text)
        runs = (
            " ".join(tokens[start : start + COPIED_WORDS]) for start in range(len(tokens) - COPIED_WORDS + 1)
        )
        return any(run not in self._public and run in self._logged for run in runs)

    @cached_property
    def _logged(self) -> str:
        messages = (message for conversation in self._conversations for message in conversation.messages)
        texts = {message["content"] for message in messages if message["role"] != "assistant"}
        return "\n".join(" ".join(words(text)) for text in texts)
