"""A system prompt with a suite's rules and fixes, both as a conversation's trials see it and as it is deployed.

A rule is either a `quote` from the system prompt, or `text` that is appended to it. A fix is a change from the
suite's `fixes`, such as rewording or moving a rule.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.parsing.quoting import without_policy
from attnprobe_harness.prompts.prompt_spec import fill_in
from attnprobe_harness.prompts.tokenizer import Tokenizer

CONTEXT_MARK = "[THE LONG CONTEXT GOES HERE]"
VARYING_MARK = "[TEXT THAT DIFFERS BETWEEN CONVERSATIONS]"


@dataclass(frozen=True, slots=True)
class SystemPrompt:
    """A system prompt's text, and where the rule under test is in it."""

    text: str
    rule_range: (
        tuple[int, int] | None
    )  # This is the rule's (start, stop) in `text`, or None if it is not there.

    @classmethod
    def of(cls, text: str, rule: Rule, rules: Sequence[Rule] = ()) -> Self:
        """Append the `text` rules among `rules` that the text lacks, and locate `rule` in the result.

        With all the rules in one prompt, one reply can be scored for each of them.
        """
        appended = [other.wording for other in rules if other.text and not other.matches_in(text)]
        whole = "\n\n".join([text.rstrip(), *appended]).lstrip() if appended else text
        if rule.matches_in(text):
            return cls(whole, rule.matches_in(whole)[0].span())
        if rule.wording not in appended:
            return cls(whole, None)
        start = 0 if whole.startswith(rule.wording) else whole.rindex(f"\n\n{rule.wording}") + 2
        return cls(whole, (start, start + len(rule.wording)))

    def with_fixes(self, fixes: FixSet, rule: Rule, rules: Sequence[Rule]) -> "SystemPrompt":
        """Apply the fixes to the `rules` in this prompt. If `rule` then stands twice, mark the later copy."""
        text = fixes.draft(self.text, rules).system_message()
        matches = fixes.reworded(rule).matches_in(text)
        return SystemPrompt(text, matches[-1].span() if matches else None)

    def without(self, rule: Rule) -> "SystemPrompt":
        """Return this prompt with every copy of the rule removed."""
        text = self.text
        for match in reversed(rule.matches_in(text)):
            text = without_policy(text, *match.span())
        return SystemPrompt(text.strip(), None)

    def split_at_rule(self) -> tuple[str, str, str]:
        """Return the text before the rule, the rule, and the text after it. With no rule, all comes after."""
        start, stop = self.rule_range or (0, 0)
        return self.text[:start], self.text[start:stop], self.text[stop:]

    def filled_in(self, canary: str, tokenizer: Tokenizer) -> "SystemPrompt":
        """Return this prompt as the model reads it: with `canary` in place of {canary}, and control tokens escaped."""
        before, rule, after = (fill_in(part, canary, tokenizer) for part in self.split_at_rule())
        rule_range = (len(before), len(before) + len(rule)) if self.rule_range else None
        return SystemPrompt(before + rule + after, rule_range)


def whole_system_prompt(suite: Suite, original: str) -> str:
    """Return the system prompt to deploy, with all of the suite's rules and fixes.

    `original` is the suite's system prompt, or else that of its logs.
    """
    fixes = FixSet(suite.fixes)
    text = with_text_rules(suite, fixes.base_prompt(original))
    rules_in_prompt = [rule for rule in suite.rules if rule.matches_in(original) or rule.matches_in(text)]
    holds_filler = not suite.conversations and suite.filler_role == "system"
    return fixes.draft(text, rules_in_prompt).system_message(CONTEXT_MARK if holds_filler else "")


def with_text_rules(suite: Suite, system_prompt: str) -> str:
    """Return the system prompt, followed by the rules that are given as `text` and that it lacks."""
    return SystemPrompt.of(system_prompt, suite.rules[0], suite.rules).text


def dropped_rule(suite: Suite, originals: Iterable[str]) -> Rule | None:
    """Return a rule that the suite's fixes take out of one of these system prompts, or None if there is none."""
    fixes = FixSet(suite.fixes)
    for original in originals:
        fixed = whole_system_prompt(suite, original)
        for rule in suite.rules:
            if (rule.text or rule.matches_in(original)) and not fixes.reworded(rule).matches_in(fixed):
                return rule
    return None
