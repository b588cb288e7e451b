"""The files with which a user applies a fix."""

from difflib import unified_diff
from pathlib import Path
from typing import Any

import yaml

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.files import atomic_write
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.result import FIX_FILE, FixResult, write_fix

PROMPT, DIFF, REMINDER, SUITE = "prompt.md", "prompt.diff", "remind.py", "suite.yaml"
FILES, EARLIER = (FIX_FILE, PROMPT, DIFF, REMINDER, SUITE), "earlier"
SUITE_HEAD = "# The run's suite with the fix in it, under `fixes`. Give it to `attnprobe run`, and then gate the run.\n"
# Their defaults depend on other keys.
ALWAYS_WRITTEN = ("name", "moves", "max_tokens", "turns", "seed", "repeats")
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
AT_THE_START = """\
    content = text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]"""
AFTER_THE_CONTEXT = """\
    start = content.rindex(question)  # the context is in this message too, and the reminder must follow it
    content = content[:start] + text + content[start:]"""


def prompt_diff(before: str, after: str) -> str:
    old, new = (f"{text}\n".splitlines(keepends=True) for text in (before, after))
    return "".join(unified_diff(old, new, "before/prompt.md", "after/prompt.md"))


def set_aside(folder: Path) -> Path:
    """Keeps the files of a fix that another is about to replace."""
    kept = folder / EARLIER / str(len([*folder.glob(f"{EARLIER}/*")]) + 1)
    kept.mkdir(parents=True, exist_ok=True)
    for name in (name for name in FILES if (folder / name).exists()):
        (folder / name).replace(kept / name)
    return kept


def write_fix_files(folder: Path, result: FixResult, fixed: Suite | None, prompt: str, diff: str) -> None:
    """An earlier call's files go, since they would not be what fix.json describes."""
    texts: dict[str, str] = {}
    if fixed:
        texts = {PROMPT: f"{prompt}\n", DIFF: diff, SUITE: _suite_file(fixed)}
        texts |= {REMINDER: _reminder_code(fixed)} if any(fix.remind for fix in fixed.fixes) else {}
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    for name, text in texts.items():
        with atomic_write(folder / name) as file:
            file.write(text.encode())
    write_fix(folder, result)


def _reminder_code(suite: Suite) -> str:
    mends, rules = FixSet(suite.fixes), {rule.id: rule for rule in suite.rules}
    reminders = [
        (mends.worded(rules[fix.rule]).wording, fix.remind.past_turn or 0, fix.remind.past_tokens or 0)
        for fix in suite.fixes
        if fix.rule and fix.remind
    ]
    with_context = not suite.conversations and suite.filler_role == "user"
    return REMINDER_CODE.format(
        reminders="\n".join(f"    {reminder!r}," for reminder in reminders),
        parameters=", question" * with_context + ", prompt_tokens" * mends.depends_on_length,
        insertion=AFTER_THE_CONTEXT if with_context else AT_THE_START,
        condition=" and prompt_tokens > tokens" if mends.depends_on_length else "",
    )


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = '"' if data != data.strip() or not data.replace("\n", "").isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style or ("|" if "\n" in data else None))


_Dumper.add_representer(str, _Dumper.represent_str)


def _suite_file(suite: Suite) -> str:
    whole, changed = suite.as_data(), suite.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    data: dict[str, Any] = {
        key: changed.get(key, whole[key]) for key in whole if key in (*changed, *ALWAYS_WRITTEN)
    }
    for fix in data["fixes"]:
        if fix.get("remind") == {}:
            fix["remind"] = "always"
    return SUITE_HEAD + yaml.dump(data, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=110)
