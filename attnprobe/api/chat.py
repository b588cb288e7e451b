"""Attention on a chat of the user's own."""

import warnings
from pathlib import Path

from attnprobe.api.targets import PathLike, local_target
from attnprobe_harness.errors import InputError
from attnprobe_harness.inspection.result import Inspection
from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.logs.reader import read_logs
from attnprobe_harness.runs.executor import Executor


def inspect_chat(
    file: Path,
    model: str,
    quotes: list[str],
    models: PathLike | None,
    conversation: str | None = None,
    all_turns: bool = False,
) -> Inspection:
    log = read_logs([file])
    chat = _chosen(log.conversations, conversation)
    from attnprobe_harness.inspection.planner import InspectPlanner, left_out

    target = local_target(model, models)
    for message in (*log.notes, *target.warnings, *left_out(chat, target)):
        warnings.warn(message, stacklevel=2)
    planner = InspectPlanner(target, chat, quotes, all_turns)
    with Executor() as executor:
        executor.run(planner)
    return planner.inspection()


def _chosen(chats: list[Conversation], wanted: str | None) -> Conversation:
    if wanted is None:
        if len(chats) > 1:
            others = f"The file holds {len(chats):,} conversations, and this is the first, {chats[0].id}."
            warnings.warn(f"{others} Choose another with --conversation.", stacklevel=2)
        return chats[0]
    if named := [chat for chat in chats if chat.id == wanted]:
        return named[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(chats):
        return chats[int(wanted) - 1]
    raise InputError(
        f"No conversation is named {wanted}. Give an id such as {chats[0].id}, or a number up to {len(chats):,}."
    )
