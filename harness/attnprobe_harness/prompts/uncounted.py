"""Estimates the tokens that a server bills and that a prompt's length leaves out.

They stay out of the length because it decides where filler is placed, and so which stored replies are found.
"""

import json
from collections.abc import Sequence

from attnprobe_harness.logs.conversation import Message, Tool, calls_in
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.tokenizer import Tokenizer

CHARACTERS_PER_REASONING_TOKEN = 2  # Text has about twice as many, and its encryption more still.


def uncounted_tool_tokens(
    tokenizer: Tokenizer, tools: list[Tool] | None, messages: Sequence[Message] = ()
) -> int:
    """Return about how many tokens the tools and the messages' calls take, where our chat template leaves them out."""
    if not tools:
        return 0
    hidden: list[object] = [] if tokenizer.traits.shows_tools else list(tools)
    if not tokenizer.traits.shows_calls:
        hidden += [call for message in messages for call in calls_in(message)]
    return len(tokenizer.encode(json.dumps(hidden, ensure_ascii=False)).ids) if hidden else 0


def most_reasoning_tokens(prompt: Prompt) -> int:
    """Return the most tokens that the earlier replies' reasoning can add, if it is sent back."""
    characters = sum(len(json.dumps(state)) for state in prompt.reasoning_states.values())
    return characters // CHARACTERS_PER_REASONING_TOKEN
