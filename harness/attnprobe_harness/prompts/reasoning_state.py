"""The reasoning that some providers want back with a model's earlier replies.

It travels on a reply's message until the prompt is built, and beside the messages from then on. So it is in no chat
template, token count or request hash, and only a backend decides whether to send it.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

from attnprobe_harness.logs.conversation import Message

REASONING_STATE = "reasoning_state"  # A message holds its state under this key.


class ReasoningState(TypedDict, total=False):
    """What came with one reply, in each provider's own form."""

    reasoning_content: str  # This is the chain of thought, as DeepSeek returns it.
    signature: str  # This is Gemini's thought signature on the text.
    call_signatures: list[str | None]  # These are Gemini's thought signatures, one for each tool call.
    is_own: bool  # If true, the server under test has signed the reply, and not one in a log.
    items: list[dict[str, Any]]  # This is the output of the Responses API, with its encrypted reasoning.


def reasoning_state_of(message: Message) -> ReasoningState:
    """Return the state in a message of the Chat Completions API, whether it is a server's or a log's."""
    state = ReasoningState()
    if (reasoning := message.get("reasoning_content")) and isinstance(reasoning, str):
        state["reasoning_content"] = reasoning
    if signature := _thought_signature(message):
        state["signature"] = signature
    call_signatures = [_thought_signature(call) for call in message.get("tool_calls") or ()]
    if any(call_signatures):
        state["call_signatures"] = call_signatures
    return state


def with_state(message: Message, state: ReasoningState | None) -> Message:
    return {**message, REASONING_STATE: state} if state else message


def without_state(message: Message) -> Message:
    if REASONING_STATE not in message:
        return message
    return {key: value for key, value in message.items() if key != REASONING_STATE}


def states_by_index(messages: Sequence[Message]) -> dict[int, ReasoningState]:
    """Return the state of each message that has one."""
    return {
        index: message[REASONING_STATE]
        for index, message in enumerate(messages)
        if REASONING_STATE in message
    }


def with_states_restored(messages: Sequence[Message], originals: Sequence[Message]) -> list[Message]:
    """Return the messages, with the state back on each that is an unchanged copy of one of `originals`."""
    unmatched = [original for original in originals if REASONING_STATE in original]
    restored = []
    # Compaction keeps the latest messages, so of two equal replies the later one is meant.
    for message in reversed(messages):
        matches = [index for index, original in enumerate(unmatched) if without_state(original) == message]
        restored.append(unmatched.pop(matches[-1]) if matches else message)
    return restored[::-1]


def _thought_signature(part: dict[str, Any]) -> str | None:
    match part:
        case {"extra_content": {"google": {"thought_signature": str(signature)}}}:
            return signature
    return None
