"""Makes a suite's changes to the prompt in an application's messages, through the same drafts as its trials.

An application may already use prompt.md as its system prompt, so a prompt that has the changes comes out the same.
"""

import re
from dataclasses import dataclass

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.deployment.chat import (
    is_from_the_user,
    split_system,
    system_text,
    text_of,
    with_system_text,
    with_text_before,
)
from attnprobe_harness.fixes.fix_set import FixSet, missing_rules
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.parsing.quoting import find_quote, without_policy

# These are what an application may have to tell a fix beside the messages, and why.
ARGUMENTS = {
    "question": "The context and the question share the user's message, so the fix must be told which part is which",
    "prompt_tokens": "The fix repeats a rule only in long prompts",
    "history": "The fix must know what the conversation was before it was shortened",
    "canary": f"The fix must know your own code, where the suite has {CANARY}",
}


@dataclass(frozen=True, slots=True)
class FixedPrompt:
    """An application's messages after the fixes, and what was found in them."""

    messages: list[Message]
    rules: list[Rule]  # The conversation holds these.
    question: str  # This is what the user last said, without any context or reminder.


def required_arguments(suite: Suite) -> list[str]:
    """Return the keys of `ARGUMENTS` without which the suite's fixes cannot be applied as they were tested."""
    fixes = FixSet(suite.fixes)
    # A reminder goes just before the question, and a check's `when` or a retry's feedback reads it.
    reads_question = suite.guards_replies or any(entry.remind for entry in suite.fixes)
    fixed_ids = {entry.rule for entry in suite.fixes}
    texts = [
        variant.wording for rule in suite.rules if {rule.id, None} & fixed_ids for variant in rule.variants
    ]
    texts += [suite.system_prompt] if fixes.replaces_system_prompt else []
    checks = (check for entry in suite.fixes for check in suite.checks_of_guard(entry).values())
    is_required = {
        "canary": CANARY in "".join(texts) or any(check.uses_canary for check in checks),
        "question": reads_question and not suite.conversations and suite.filler_role == "user",
        "prompt_tokens": fixes.depends_on_length,
        "history": bool(suite.compact) and any(fix.reads_whole_history for fix in fixes.rule_fixes),
    }
    return [name for name in ARGUMENTS if is_required[name]]


class PromptFixer:
    """Applies the fixes of one suite to chats. It keeps no state of a chat."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._fixes = FixSet(suite.fixes)
        # A new system prompt was validated for every rule, and holds them all.
        fixed_ids = {entry.rule for entry in suite.fixes}
        self._rules = [rule for rule in suite.rules if rule.id in fixed_ids or None in fixed_ids]
        self._required = required_arguments(suite)

    def holds_the_rules(self, messages: list[Message], canary: str) -> bool:
        """Return whether the chat holds the rules that were fixed, in their old words or their new ones."""
        texts = _instruction_texts(messages)
        return all(self._as_held(rule, texts, canary) for rule in self._rules)

    def fix(
        self,
        messages: list[Message],
        question: str | None,
        prompt_tokens: int | None,
        history: list[Message] | None,
        canary: str,
    ) -> FixedPrompt:
        """Return the chat with the fixes. Raise InputError if it lacks a rule, or a required argument is None."""
        given = {
            "question": question,
            "prompt_tokens": prompt_tokens,
            "history": history,
            "canary": canary or None,
        }
        for name in self._required:
            if given[name] is None:
                raise InputError(f"{ARGUMENTS[name]}. Pass {name}=.")
        history = history or messages
        texts = _instruction_texts(history)
        if canary and not any(canary in text for text in texts):
            raise InputError("The prompt does not hold the code that was given as canary.")
        rules = [self._require_rule(rule, texts, canary) for rule in self._rules]
        fixes = self._fixes.with_canary(canary) if canary else self._fixes

        system_messages, chat = split_system(messages)
        user_indices = [index for index, message in enumerate(chat) if is_from_the_user(message)]
        if not user_indices:
            raise InputError("The messages hold nothing that the user has said.")
        index = user_indices[-1]
        if question and question not in text_of(chat[index]):
            raise InputError("The user's last message does not hold the text that was given as question.")

        old_system = system = system_text(system_messages)
        if fixes.replaces_system_prompt:
            system = self._with_new_system_prompt(system, history, fixes.base_prompt(""), rules, canary)
        # A rule is looked for in the words that it has here, which may be the new ones already.
        sent = [{"role": "user", "content": text} for text in _instruction_texts(chat)]
        as_found = [self._as_found(rule, [system, *texts], fixes) for rule in rules]
        dropped = missing_rules(as_found, system, sent)
        turn = sum(map(is_from_the_user, history))
        draft = fixes.draft(system, as_found, prompt_tokens or 0, turn, dropped)

        asked = question or text_of(chat[index])
        if reminders := "\n\n".join(dict.fromkeys(draft.before_question)):
            chat[index] = with_text_before(chat[index], reminders, question)
        if (new_system := draft.system_message()) != old_system.strip():
            system_messages = [with_system_text(system_messages, new_system)]
        return FixedPrompt([*system_messages, *draft.with_examples(chat, index)], rules, asked)

    def _as_held(self, rule: Rule, texts: list[str], canary: str) -> Rule | None:
        """Return the rule in the one of its own wordings that the texts hold, or None if they lack its new one too."""
        variants = [variant.with_canary(canary) for variant in rule.variants]
        held = next((variant for variant in variants if any(map(variant.matches_in, texts))), None)
        has_new_words = any(map(self._fixes.reworded(rule).with_canary(canary).matches_in, texts))
        return held or (variants[0] if has_new_words else None)

    def _require_rule(self, rule: Rule, texts: list[str], canary: str) -> Rule:
        if held := self._as_held(rule, texts, canary):
            return held
        advice = ""
        if self._suite.compact:
            advice += " If your application has shortened the chat, pass the whole of it as history=."
        if len(self._rules) > 1:
            advice += " If this prompt is meant to hold only some of the rules, name those in load_fix(rules=[...])."
        raise InputError(
            f"The prompt does not hold the rule {rule.id}, so the fix was not validated on it. "
            f"The rule's words are: {rule.wording}{advice}"
        )

    @staticmethod
    def _as_found(rule: Rule, texts: list[str], fixes: FixSet) -> Rule:
        """Return the rule in its new words if the texts have those, and otherwise as it is."""
        reworded = fixes.reworded(rule)
        has_new_words = any(map(reworded.matches_in, texts))
        # Shorter new words may be no more than a part of the old ones.
        is_part_of_old = reworded.matches_in(rule.wording) and any(map(rule.matches_in, texts))
        return reworded if has_new_words and not is_part_of_old else rule

    def _with_new_system_prompt(
        self, system: str, history: list[Message], new: str, rules: list[Rule], canary: str
    ) -> str:
        """Return the system message with `new` in place of the old prompt. Any context in it stays."""
        suite = self._suite
        old = suite.system_prompt.replace(CANARY, canary)
        if not old and suite.conversations:  # The trials replaced the whole system prompt of each log.
            old = system_text(split_system(history)[0]).strip()
        if find_quote(new, system) and not (len(old) > len(new) and find_quote(old, system)):
            return system
        before, after = "", system
        if old:
            if not (matches := find_quote(old, system)):
                raise InputError(
                    "The fix replaces the system prompt that was tested, and this prompt is another. "
                    "Use prompt.md of the fix as your system prompt."
                )
            before, after = system[: matches[0].start()], system[matches[0].end() :]
        elif after:
            after = f"\n\n{after}"
        for rule in (rule for rule in rules if rule.text):  # The suite appends these to its system prompt.
            if not rule.matches_in(new) and not rule.matches_in(before + after):
                after = f"\n\n{rule.wording}{after}"
            elif rule.matches_in(new) and (copies := rule.matches_in(after)):
                after = re.sub(r"\A\n{3,}", "\n\n", without_policy(after, *copies[0].span()))
        return before + new + after


def _instruction_texts(messages: list[Message]) -> list[str]:
    """Return the texts in which a rule can stand. A reply or a tool's result that quotes it does not count."""
    kept = (m for m in messages if m["role"] not in ("assistant", "tool", "user") or is_from_the_user(m))
    return [text_of(message) for message in kept]
