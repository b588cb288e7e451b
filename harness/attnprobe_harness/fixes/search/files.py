"""Writes the files with which a user applies a fix: the new prompt, its diff, a suite, and code for reminders."""

from difflib import unified_diff
from pathlib import Path
from typing import Any

import yaml

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.files import atomic_write
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.result import FIX_FILE, FixResult, write_fix

PROMPT_FILE = "prompt.md"
DIFF_FILE = "prompt.diff"
REMINDER_FILE = "remind.py"
FIXED_SUITE_FILE = "suite.yaml"
ALL_FIX_FILES = (FIX_FILE, PROMPT_FILE, DIFF_FILE, REMINDER_FILE, FIXED_SUITE_FILE)
ARCHIVE_FOLDER = "earlier"

SUITE_HEAD = "# The run's suite with the fix in it, under `fixes`. Give it to `attnprobe run`, and then gate the run.\n"
# These keys of a suite are written even at their defaults, because those defaults depend on other keys.
ALWAYS_WRITTEN = ("name", "moves", "max_tokens", "turns", "seed", "repeats")

# This is the template of remind.py. Its `insertion` is one of the two snippets after it.
REMINDER_CODE = '''\
"""Repeats a rule before the user's last message. Send what remind() returns, and keep your history as it was."""

# A rule, and the turn and the number of prompt tokens past which it is repeated.
REMINDERS = [
{reminders}
]


def remind(messages{parameters}):
    turns = [at for at, message in enumerate(messages) if is_from_the_user(message)]
    due = [rule for rule, turn, tokens in REMINDERS if len(turns) > turn{condition}]
    if not due:
        return messages
    at, text = turns[-1], "\\n\\n".join(due) + "\\n\\n"
    content = messages[at]["content"]
{insertion}
    return [*messages[:at], {{**messages[at], "content": content}}, *messages[at + 1 :]]


def is_from_the_user(message):
    """Anthropic's API sends a tool's result as a user's message too."""
    if message["role"] != "user":
        return False
    return isinstance(message["content"], str) or message["content"][0]["type"] != "tool_result"
'''
INSERT_AT_START = """\
    content = text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]"""
INSERT_AFTER_CONTEXT = """\
    start = content.rindex(question)  # the context is in this message too, and the reminder must follow it
    content = content[:start] + text + content[start:]"""


def prompt_diff(before: str, after: str) -> str:
    """Return the unified diff between two system prompts."""
    old_lines = f"{before}\n".splitlines(keepends=True)
    new_lines = f"{after}\n".splitlines(keepends=True)
    return "".join(unified_diff(old_lines, new_lines, "before/prompt.md", "after/prompt.md"))


def archive_earlier_fix(folder: Path) -> Path:
    """Move the files of the folder's current fix into a new numbered subfolder, and return that."""
    number = len(list(folder.glob(f"{ARCHIVE_FOLDER}/*"))) + 1
    archive = folder / ARCHIVE_FOLDER / str(number)
    archive.mkdir(parents=True, exist_ok=True)
    for name in ALL_FIX_FILES:
        if (folder / name).exists():
            (folder / name).replace(archive / name)
    return archive


def write_fix_files(
    folder: Path, result: FixResult, fixed_suite: Suite | None, prompt: str, diff: str
) -> None:
    """Write fix.json and, if there is a `fixed_suite`, the files that apply its fixes.

    An earlier search's files are deleted, since they would not be what fix.json describes.
    """
    texts: dict[str, str] = {}
    if fixed_suite:
        texts = {PROMPT_FILE: f"{prompt}\n", DIFF_FILE: diff, FIXED_SUITE_FILE: _suite_yaml(fixed_suite)}
        if any(entry.remind for entry in fixed_suite.fixes):
            texts[REMINDER_FILE] = _reminder_code(fixed_suite)
    folder.mkdir(parents=True, exist_ok=True)
    for name in ALL_FIX_FILES:
        (folder / name).unlink(missing_ok=True)
    for name, text in texts.items():
        with atomic_write(folder / name) as file:
            file.write(text.encode())
    write_fix(folder, result)


def _reminder_code(suite: Suite) -> str:
    """Return the source of remind.py, which adds the suite's reminders to a list of messages."""
    fix_set = FixSet(suite.fixes)
    rules = {rule.id: rule for rule in suite.rules}
    reminders = [
        (
            fix_set.reworded(rules[entry.rule]).wording,
            entry.remind.past_turn or 0,
            entry.remind.past_tokens or 0,
        )
        for entry in suite.fixes
        if entry.rule and entry.remind
    ]
    is_context_in_user_message = not suite.conversations and suite.filler_role == "user"
    parameters = ", question" if is_context_in_user_message else ""
    if fix_set.depends_on_length:
        parameters += ", prompt_tokens"
    return REMINDER_CODE.format(
        reminders="\n".join(f"    {reminder!r}," for reminder in reminders),
        parameters=parameters,
        insertion=INSERT_AFTER_CONTEXT if is_context_in_user_message else INSERT_AT_START,
        condition=" and prompt_tokens > tokens" if fix_set.depends_on_length else "",
    )


class _ReadableDumper(yaml.SafeDumper):
    """Writes text of several lines as a block, unless only quotes would keep it exactly as it is."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if data != data.strip() or not data.replace("\n", "").isprintable():
            style = '"'
        elif "\n" in data:
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_ReadableDumper.add_representer(str, _ReadableDumper.represent_str)


def _suite_yaml(suite: Suite) -> str:
    """Return the suite as the text of a YAML file, without most keys that are at their defaults."""
    complete = suite.as_data()
    non_default = suite.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    data: dict[str, Any] = {
        key: non_default.get(key, value)
        for key, value in complete.items()
        if key in non_default or key in ALWAYS_WRITTEN
    }
    for entry in data["fixes"]:
        for key in entry.keys() & FIXES.keys():
            entry[key] = FIXES[key].short_form(entry[key])
    return SUITE_HEAD + yaml.dump(
        data, Dumper=_ReadableDumper, allow_unicode=True, sort_keys=False, width=110
    )
