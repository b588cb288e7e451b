"""Reads what a suite is drafted from: a system prompt in a text or Markdown file, or logs that hold one."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Conversation, calls_in, parse_arguments
from attnprobe_harness.logs.loading import read_logs
from attnprobe_harness.parsing.base import read_text

LOG_SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_PROMPT_CHARACTERS = 1_000_000
_JSON_RECORD_START = re.compile(r'[\s\[]*\{\s*"')


@dataclass(slots=True)
class ToolOutline:
    """What a writer is told of a tool. It holds no value from a logged call."""

    description: str = ""
    arguments: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class DraftSource:
    """A system prompt, and the file that it came from."""

    path: Path
    prompt: str
    logged_replies: int | None = None  # It is None unless the file holds logs.
    tools: dict[str, ToolOutline] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def is_logs(self) -> bool:
        return self.logged_replies is not None


def read_source(path: Path) -> DraftSource:
    """Read a prompt or logs. Raises InputError."""
    text = read_text(path)
    is_logs = path.suffix.lower() in LOG_SUFFIXES or _JSON_RECORD_START.match(text)
    source = _read_logged_prompt(path) if is_logs else DraftSource(path, text.rstrip())
    if len(source.prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The prompt in {path} is over the limit of {MAX_PROMPT_CHARACTERS:,} characters.")
    return source


def _read_logged_prompt(path: Path) -> DraftSource:
    """Return the logs' most common system prompt, with the tools of the conversations."""
    logs = read_logs([path])
    prompts = Counter(conversation.system for conversation in logs.conversations if conversation.system)
    if not prompts:
        raise InputError(
            f"No conversation in {path} has a system prompt. Save the prompt as text and draft from that, and then "
            "give the suite the logs as its conversations."
        )
    ((prompt, count),) = prompts.most_common(1)
    notes = list(logs.notes)
    if len(prompts) > 1:
        notes.append(
            f"The logs have {len(prompts):,} different system prompts. The rules are from the most common, which "
            f"{count:,} of {len(logs.conversations):,} conversations have."
        )
    return DraftSource(path, prompt, logs.counts()["replies"], _tools_of(logs.conversations), notes)


def _tools_of(conversations: list[Conversation]) -> dict[str, ToolOutline]:
    """Return the tools that are offered or called, by their names."""
    tools: dict[str, ToolOutline] = {}
    for conversation in conversations:
        for function in (tool["function"] for tool in conversation.tools or ()):
            outline = tools.setdefault(function["name"], ToolOutline())
            outline.description = str(function.get("description") or "")
            schema = function.get("parameters")
            properties = schema.get("properties") if isinstance(schema, dict) else None
            outline.arguments.update(properties if isinstance(properties, dict) else ())
        for name, arguments in (call for message in conversation.messages for call in calls_in(message)):
            tools.setdefault(name, ToolOutline()).arguments.update(parse_arguments(arguments) or ())
    return dict(sorted(tools.items()))
