"""Attention on a chat of the user's own."""

import warnings
from pathlib import Path

from attnprobe.api.targets import PathLike, local_target
from attnprobe_harness.analysis.inspection import Inspection
from attnprobe_harness.prompts.quoted import defused
from attnprobe_harness.spec.chat import load_chat


def inspect_chat(file: Path, model: str, quotes: list[str], models: PathLike | None) -> Inspection:
    chat = load_chat(file)
    from attnprobe.experiments.own_prompt import inspect_messages, left_out

    target = plain = local_target(model, models)
    if chat.tools:
        variables = {**target.entry.chat_template_kwargs, "tools": defused(target.tokenizer, chat.tools)}
        target = local_target(target.entry.model_copy(update={"chat_template_kwargs": variables}), models)
    for message in (*target.warnings, *left_out(chat, target, plain)):
        warnings.warn(message, stacklevel=2)
    return inspect_messages(target, chat.messages, quotes)
