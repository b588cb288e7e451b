"""A suite's system prompt with all of its rules and fixes, as a user would deploy it."""

from collections.abc import Iterable

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.prompts.chat import SystemPrompt

CONTEXT_MARK = "[THE LONG CONTEXT GOES HERE]"


def whole_system_prompt(suite: Suite, original: str) -> str:
    """`original` is the suite's system prompt, or else that of its logs."""
    fixes = FixSet(suite.fixes)
    text = with_text_rules(suite, fixes.base_prompt(original))
    held = [rule for rule in suite.rules if rule.found_in(original) or rule.found_in(text)]
    context = CONTEXT_MARK if not suite.conversations and suite.filler_role == "system" else ""
    return fixes.draft(text, held).system_message(context)


def with_text_rules(suite: Suite, system_prompt: str) -> str:
    """Return the system prompt, followed by the rules that are given as `text` and that it lacks."""
    return SystemPrompt.of(system_prompt, suite.rules[0], suite.rules).text


def dropped_rule(suite: Suite, originals: Iterable[str]) -> Rule | None:
    """Return a rule that one of the `originals` holds and that the suite's fixes take out of it, if there is one."""
    fixes = FixSet(suite.fixes)
    for original in originals:
        fixed = whole_system_prompt(suite, original)
        for rule in suite.rules:
            if (rule.text or rule.found_in(original)) and not fixes.worded(rule).found_in(fixed):
                return rule
    return None
