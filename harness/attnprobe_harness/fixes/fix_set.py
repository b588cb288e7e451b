"""Applies all of a suite's fixes to one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.fixes.kinds.base import PromptDraft
from attnprobe_harness.fixes.kinds.steer import SteerSettings
from attnprobe_harness.logs.conversation import Message


@dataclass(frozen=True, slots=True)
class SteeredRules:
    """The rules of one prompt that the model's attention is steered towards, and the settings that they share."""

    settings: SteerSettings
    wordings: tuple[str, ...]  # These are the texts of the rules, after any rewording.


class FixSet:
    """A suite's fixes. Methods take the `rules` that one prompt holds, since a fix acts only where its rule is."""

    def __init__(self, entries: Sequence[FixEntry]) -> None:
        self._prompt_entries = [entry for entry in entries if not entry.rule]
        self._rule_entries = [entry for entry in entries if entry.rule]

    @property
    def replaces_system_prompt(self) -> bool:
        """Return whether a fix acts on the whole system prompt, and so on the prompts of every rule."""
        return bool(self._prompt_entries)

    @property
    def depends_on_length(self) -> bool:
        """Return whether a fix needs to know the length of the prompt."""
        return any(fix.depends_on_length for entry in self._rule_entries for fix in entry.fixes)

    def base_prompt(self, original: str) -> str:
        """Return the system prompt after the fixes of the whole prompt, and before those of single rules."""
        draft = PromptDraft(original, wordings={})
        for entry in self._prompt_entries:
            entry.edit(draft)
        return draft.system

    def draft(self, base_prompt: str, rules: Sequence[Rule], tokens: int = 0, turn: int = 1) -> PromptDraft:
        """Return the parts of a prompt of `tokens` tokens, at that turn, after the fixes of `rules`.

        The fixes go in the suite's order, so the prompt is the same whichever rule is scored on it.
        """
        draft = PromptDraft(base_prompt, {rule.id: rule.wording for rule in rules}, tokens, turn)
        for entry in self._rule_entries:
            if entry.rule in draft.wordings:
                entry.edit(draft)
        return draft

    def reworded(self, rule: Rule) -> Rule:
        """Return the rule in the words that its fixes give it."""
        wording = self.draft("", [rule]).wordings[rule.id]
        return rule if wording == rule.wording else rule.model_copy(update={"text": wording, "quote": None})

    def is_placed(self, rule: Rule) -> bool:
        """Return whether a fix pins the rule to an end of the system message."""
        draft = self.draft("", [rule])
        return bool(draft.rules_first or draft.rules_last)

    def steering(self, rules: Sequence[Rule]) -> SteeredRules | None:
        """Return how the prompt is steered, or None if none of its rules is."""
        draft = self.draft("", rules)
        if not draft.steering:
            return None
        settings, *others = set(draft.steering.values())
        if others:
            names = " and ".join(draft.steering)
            raise InputError(f"{names} stand in one prompt, so they can only be steered in the same way.")
        return SteeredRules(settings, tuple(draft.wordings[rule_id] for rule_id in draft.steering))

    def apply(self, messages: Sequence[Message], rules: Sequence[Rule], tokens: int = 0) -> list[Message]:
        """Return a chat with the fixes in its text, as a trial on that chat would send it.

        The chat must start with a system message, and hold a user's message. `tokens` is its length.
        """
        original = messages[0]["content"]
        base_prompt = self.base_prompt(original)
        rules_in_chat = [rule for rule in rules if rule.matches_in(original) or rule.matches_in(base_prompt)]
        user_messages = [index for index, message in enumerate(messages) if message["role"] == "user"]
        draft = self.draft(base_prompt, rules_in_chat, tokens, turn=len(user_messages))
        fixed = [dict(message) for message in messages]
        fixed[0]["content"] = draft.system_message()
        question = fixed[user_messages[-1]]
        question["content"] = "\n\n".join([*dict.fromkeys(draft.before_question), question["content"]])
        return fixed
