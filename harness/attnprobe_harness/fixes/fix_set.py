"""Applies all of a suite's fixes to one prompt."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.fixes.kinds.base import Fix, PromptDraft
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
        return any(fix.depends_on_length for fix in self.rule_fixes)

    @property
    def rule_fixes(self) -> list[Fix[Any]]:
        """Return the fixes of all single rules."""
        return [fix for entry in self._rule_entries for fix in entry.fixes]

    def with_canary(self, canary: str) -> "FixSet":
        """Return the fixes with that code in place of {canary}, for a prompt that holds the code already."""
        code = json.dumps(canary)[1:-1]
        texts = (json.dumps(entry.as_data()) for entry in (*self._prompt_entries, *self._rule_entries))
        return FixSet([FixEntry.model_validate(json.loads(text.replace(CANARY, code))) for text in texts])

    def base_prompt(self, original: str) -> str:
        """Return the system prompt after the fixes of the whole prompt, and before those of single rules."""
        draft = PromptDraft(original, wordings={})
        for entry in self._prompt_entries:
            entry.edit(draft)
        return draft.system

    def draft(
        self,
        base_prompt: str,
        rules: Sequence[Rule],
        tokens: int = 0,
        turn: int = 1,
        dropped: Collection[str] = (),
    ) -> PromptDraft:
        """Return the parts of a prompt of `tokens` tokens, at that turn, after the fixes of `rules`.

        The fixes go in the suite's order, so the prompt is the same whichever rule is scored on it. `dropped` are the
        ids of the rules that compaction has taken out.
        """
        draft = PromptDraft(base_prompt, {rule.id: rule.wording for rule in rules}, tokens, turn, dropped)
        for entry in self._rule_entries:
            if entry.rule in draft.wordings:
                entry.edit(draft)
        return draft

    def example_messages(self, rules: Sequence[Rule]) -> list[Message]:
        """Return every message that the fixes of those rules add as an example."""
        return self.draft("", rules).with_examples([], 0)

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


def missing_rules(rules: Sequence[Rule], system: str, history: Sequence[Message]) -> set[str]:
    """Return the ids of the rules that neither the system prompt nor a user's message holds."""
    texts = [system, *(message["content"] for message in history if message["role"] in ("user", "system"))]
    return {rule.id for rule in rules if not any(map(rule.matches_in, texts))}
