"""Writes a draft as a commented YAML file."""

import os
from pathlib import Path
from textwrap import indent, wrap

from attnprobe_harness.drafting.draft import Draft
from attnprobe_harness.drafting.drafted_rule import DraftedRule
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.yaml_writing import readable_yaml

COMMENT_WIDTH = 110
HEAD = """\
# A suite from `attnprobe draft`, with a rule for each policy of the system prompt.
# Delete the rules that only state a fact. The report counts each policy that has no rule as not tested.
#
# A judge's check asks another model about each reply. A mechanical check is free and exact. To use one,
# replace a rule's `check` with one such as these:
#   check: {starts_with: Ahoy}
#   check: {words: {max: 50}}
#   check: {not_contains: ' cheap '}
"""
ON_CALLS = """\
#   check: {not: {calls: issue_refund}}
#   check: {not: {all: [{calls: true}, {regex: '\\S'}]}}    # no text beside a call
#   check: {every_call: {name: issue_refund, after: {calls: get_order}}}
#   check: {every_call: {name: issue_refund, after: {last_user_message: {contains: ' yes '}}}}
#   check: {every_call: {name: issue_refund, argument: amount, passes: {number: {max: 100}}}}
"""
ON_EXAMPLES = """\
# Beside it, replies whose verdict you know will test the check at each run:
#   check_examples: {obeys: [Ahoy! It is at nine.], breaks: [It is at nine.]}
"""
KEY_ORDER = ("id", "quote", "written_by", "kind", "when", "applies", "check", "check_examples")


def require_new_file(path: Path) -> None:
    """Raise InputError if the file cannot be written, which must be known before a writer is paid."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and draft never overwrites a file. Name another with --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    path.unlink()


def write_suite(draft: Draft, path: Path) -> None:
    """Write the draft to a new file, whose paths are relative to it."""
    source_path = Path(os.path.relpath(draft.source.path.resolve(), path.parent.resolve())).as_posix()
    head = HEAD + (ON_CALLS if draft.source.tools else "") + ON_EXAMPLES
    if draft.source.tools:
        head += _comment(f"The logs' tools: {', '.join(draft.source.tools)}")
    rules = (indent(_rule_text(rule, draft), "  ", lambda _: True) for rule in draft.policies)
    text = f"{head}\n{readable_yaml(draft.settings(source_path))}\nrules:\n" + "\n".join(rules)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def _rule_text(rule: DraftedRule, draft: Draft) -> str:
    if rule.keys is None:
        return _comment(f"Left out: “{rule.policy.text}” {rule.comment}")
    data = rule.as_data()
    ordered = {key: data[key] for key in KEY_ORDER if key in data} | data
    text = _comment(rule.comment) + readable_yaml([ordered])
    if "questions" not in data and not draft.source.is_logs:
        text += "  questions: []    # What might a user say that puts this policy to the test?\n"
    return text


def _comment(text: str) -> str:
    """Return the text as lines of a comment, which nothing in it can end."""
    one_line = "".join(character if character.isprintable() else " " for character in text)
    return "".join(f"# {line}\n" for line in wrap(one_line, COMMENT_WIDTH))
