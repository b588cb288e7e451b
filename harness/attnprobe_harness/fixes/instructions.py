"""Says what a fix adds to a request, and gives the lines of Python that apply it, for fix.json and the report."""

import sys

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.deployment.prompt_fixer import required_arguments
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.guard import ANSWER_THIS, FEEDBACK
from attnprobe_harness.fixes.kinds.base import example_messages
from attnprobe_harness.fixes.result import Addition
from attnprobe_harness.parsing.functions import function_name

# These are the variables that the lines of Python pass, where the argument's own name would not be clear.
PLACEHOLDERS = {"history": "whole_conversation", "canary": "your_code"}


def additions(suite: Suite) -> list[Addition]:
    """Return all that the suite's fixes add to a request beside the system prompt, in the order of a chat."""
    draft = FixSet(suite.fixes).draft("", suite.rules, tokens=sys.maxsize, turn=sys.maxsize)
    added = [
        Addition("After the system message", example_messages(draft.examples_at_start)),
        Addition("Before the user's last message", example_messages(draft.examples_at_end)),
    ]
    for entry in suite.fixes:
        wording = draft.wordings.get(entry.rule, "")
        if entry.pin:
            where = "At the end of the system message, once compaction has dropped the rule"
            added.append(Addition(where, [{"role": "system", "content": wording}]))
        if entry.remind:
            where = "In the user's last message, as a paragraph before the question"
            added.append(Addition(where, [{"role": "user", "content": wording}]))
        if entry.prefill:
            added.append(
                Addition("As the start of the reply", [{"role": "assistant", "content": entry.prefill}])
            )
        if entry.retry:
            feedback = FEEDBACK.format(
                rules=wording, request=ANSWER_THIS.format(message="[THE USER'S MESSAGE]")
            )
            added.append(
                Addition("After a reply that breaks the rule", [{"role": "user", "content": feedback}])
            )
    return [addition for addition in added if addition.messages]


def python_lines(suite: Suite, folder: str) -> str:
    """Return the code with which an application applies the suite's fixes, which are in that folder."""
    checks = (check for entry in suite.fixes for check in suite.checks_of_guard(entry).values())
    names = [
        function_name(source).rpartition(":")[2] for check in checks for source in check.values_of("python")
    ]
    options = f", checks=[{', '.join(dict.fromkeys(names))}]" if names else ""
    fixed_ids = [entry.rule for entry in suite.fixes if entry.rule]
    if (
        suite.rules_apart and len(fixed_ids) > 1
    ):  # No prompt holds them all, so each prompt needs a fix of its own.
        options += f", rules={fixed_ids[:1]!r}"
    options += ", steered=True" if suite.is_steered else ""
    arguments = "".join(f", {name}={PLACEHOLDERS.get(name, name)}" for name in required_arguments(suite))
    lines = ["import attnprobe", "", f"fix = attnprobe.load_fix({folder!r}{options})"]
    if not suite.is_steered:
        call = f"    client.chat.completions.create, model=name, messages=messages{arguments}"
        return "\n".join([*lines, "response = fix.complete(", call, ")"])
    template = 'add_generation_prompt=True, return_tensors="pt", return_dict=True'
    return "\n".join(
        [
            *lines,
            f"inputs = tokenizer.apply_chat_template(fix.apply(messages{arguments}), {template})",
            f"with attnprobe.steer(model, tokenizer, {folder!r}):",
            "    output = model.generate(**inputs, max_new_tokens=100)",
        ]
    )
