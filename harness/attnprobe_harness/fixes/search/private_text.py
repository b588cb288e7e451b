"""Keeps the text of a user's logs out of the fix's folder, which is meant to be committed."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import groupby

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.prompts.system_prompt import VARYING_MARK
from attnprobe_harness.scoring.degenerate import words

COPIED_WORDS = (
    7  # So many words in a row are taken for a copy. Fewer may be a phrase that anyone would write.
)


def shared_system_prompt(prompt: str, others: Collection[str], rules: Sequence[Rule]) -> str:
    """Return the prompt with a mark in place of the lines that one of the `others` lacks, but for the rules in them.

    An application often writes a customer's details into its system prompt.
    """
    lines_of_others = [set(other.splitlines()) for other in others]
    is_kept = []
    for line in prompt.splitlines(keepends=True):
        text = line.splitlines()[0]
        is_shared = not text.strip() or all(text in lines for lines in lines_of_others)
        is_kept += [is_shared] * len(text) + [True] * (len(line) - len(text))
    for match in (match for rule in rules for match in rule.matches_in(prompt)):
        is_kept[match.start() : match.end()] = [True] * len(match[0])
    pieces = []
    for kept, group in groupby(zip(prompt, is_kept, strict=True), key=lambda pair: pair[1]):
        text = "".join(character for character, _ in group)
        pieces.append(text.replace(text.strip(), VARYING_MARK) if text.strip() and not kept else text)
    return "".join(pieces)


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
