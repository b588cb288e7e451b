"""A suite's system prompt with all of its rules and fixes, as a user would deploy it."""

from attnprobe_harness.prompts.chat import SystemPrompt
from attnprobe_harness.prompts.mending import Mends
from attnprobe_harness.spec.suite import Suite

CONTEXT_MARK = "[THE LONG CONTEXT GOES HERE]"


def whole_system_prompt(suite: Suite, original: str) -> str:
    """`original` is the suite's system prompt, or else that of its logs."""
    mends = Mends(suite.fixes)
    text = SystemPrompt.of(mends.system_prompt or original, suite.rules[0], suite.rules).text
    arranged = mends.arranged(text, [rule for rule in suite.rules if rule.text or rule.found_in(original)])
    context = CONTEXT_MARK if not suite.conversations and suite.filler_role == "system" else ""
    return "\n\n".join(filter(None, [*arranged.first, arranged.body.strip(), context, *arranged.last]))
