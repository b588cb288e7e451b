"""Says what a fix adds to a request, and gives the lines of Python that apply it, for fix.json and the report."""

import sys

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.deployment.prompt_fixer import required_arguments
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.guard import ANSWER_THIS, FEEDBACK
from attnprobe_harness.fixes.kinds.base import example_messages
from attnprobe_harness.fixes.result import Addition
from attnprobe_harness.parsing.functions import function_name

# These are the variables that the lines of Python pass for each argument.
PLACEHOLDERS = {"question": "question", "prompt_tokens": "prompt_tokens", "history": "whole_conversation"}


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
    rules = {rule.id: rule for rule in suite.rules}
    checks = [
        name for entry in suite.fixes for name in _functions_to_pass(rules.get(entry.rule), entry.as_data())
    ]
    options = f", checks=[{', '.join(dict.fromkeys(checks))}]" if checks else ""
    options += ", steered=True" if suite.is_steered else ""
    arguments = "".join(f", {name}={PLACEHOLDERS[name]}" for name in required_arguments(suite))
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


def _functions_to_pass(rule: Rule | None, entry: dict[str, object]) -> list[str]:
    """Return the names of the user's functions that this entry's prefill or retry calls."""
    if rule is None or not entry.keys() & {"retry", "prefill"}:
        return []
    checks = [rule.when, *((rule.check, rule.applies) if "retry" in entry else ())]
    sources = (source for check in checks if check for source in check.values_of("python"))
    return [function_name(source).rpartition(":")[2] for source in sources]
