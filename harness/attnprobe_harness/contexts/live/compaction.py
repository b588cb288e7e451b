"""Shortens a conversation's history before each request, as the suite says that its application does."""

from collections.abc import Callable
from typing import Any

from attnprobe_harness.config.live import Compaction
from attnprobe_harness.contexts.chats import how_many_fit
from attnprobe_harness.contexts.live.user_functions import Memo, UserFunction
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.reasoning_state import with_states_restored, without_state

ROLES = ("system", "user", "assistant", "tool")


class Compactor:
    """Applies a suite's `compact`. The built-in ways drop whole turns, so that no tool result loses its call."""

    def __init__(self, settings: Compaction, function: UserFunction | None, memo: Memo) -> None:
        self._settings = settings
        self._function = function
        self._memo = memo

    def __call__(
        self, system: str, history: list[Message], count_tokens: Callable[[list[Message]], int]
    ) -> tuple[str, list[Message]]:
        """Return the system prompt and the history to send. `count_tokens` measures the prompt for a history."""
        if self._function:
            system_message = [{"role": "system", "content": system}] if system else []
            result = self._function(self._memo, [[*system_message, *map(without_state, history)]], {})
            messages = with_states_restored(_checked_messages(result, self._function.name), history)
            return (
                (messages[0]["content"], messages[1:]) if messages[0]["role"] == "system" else ("", messages)
            )
        # The history may start at any of these, from the shortest to the longest. The current turn always stays.
        turn_starts = {index for index, message in enumerate(history) if message["role"] == "user"}
        starts = sorted({0, *turn_starts}, reverse=True)
        if self._settings.last:
            fitting = sum(len(history) - start <= self._settings.last for start in starts)
        else:
            limit = self._settings.tokens or 0
            fitting = how_many_fit(len(starts), lambda index: count_tokens(history[starts[index] :]), limit)
        return system, history[starts[max(fitting, 1) - 1] :]


def _checked_messages(result: Any, function_name: str) -> list[Message]:
    """Return what the user's function returned, or raise InputError unless a model can reply to it."""
    is_list_of_messages = isinstance(result, list) and all(
        isinstance(message, dict)
        and message.get("role") in ROLES
        and isinstance(message.get("content") or "", str)
        for message in result
    )
    if not is_list_of_messages or all(message["role"] in ("system", "assistant") for message in result):
        raise InputError(
            f"The function of {function_name} must return a list of messages, each with a role and a text as its "
            "content, in which the user or a tool says something."
        )
    return [{**message, "content": message.get("content") or ""} for message in result]
