"""Answers the tool calls of a live conversation. No real tool is run, unless the user's own function runs one."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.contexts.live.user_functions import Memo, UserFunction
from attnprobe_harness.logs.builtin import builtin_tool_result
from attnprobe_harness.logs.conversation import (
    Call,
    Conversation,
    Message,
    calls_in,
    parse_arguments,
    same_tool,
)


@dataclass(frozen=True, slots=True)
class _LoggedResult:
    """A call in the log, and what its tool returned."""

    turn: int
    name: str
    arguments: dict[str, Any] | None
    text: str


class ToolResults:
    """Finds the result of each call that the model makes in one conversation."""

    def __init__(
        self, logged: Conversation, function: UserFunction | None, memo: Memo, is_builtin: bool
    ) -> None:
        self._conversation_id = logged.id
        self._logged = list(_logged_results(logged))
        self._function = function
        self._memo = memo
        self._is_builtin = is_builtin

    def result(
        self, call: Call, turn: int, earlier_calls: Sequence[Call], history: list[Message]
    ) -> str | None:
        """Return the call's result from the log, the user's function or the built-in tools, or None if none has one.

        `earlier_calls` are those that the model has already made in this turn.
        """
        if (logged := self._logged_result(call, turn, earlier_calls.count(call))) is not None:
            return logged
        if self._function:
            optional = {"history": history, "conversation_id": self._conversation_id}
            result = self._function(self._memo, [call["name"], call["arguments"]], optional)
            if result is not None:
                return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        return builtin_tool_result(self._conversation_id, call) if self._is_builtin else None

    def _logged_result(self, call: Call, turn: int, times_asked: int) -> str | None:
        """Return the logged result of the same call. A result may change as a conversation goes on.

        So this turn's results are taken in their order, then the latest earlier one, and then the first later one.
        """
        same_calls = [
            logged
            for logged in self._logged
            if logged.arguments == call["arguments"] and same_tool(call["name"], logged.name)
        ]
        if in_this_turn := [logged for logged in same_calls if logged.turn == turn]:
            return in_this_turn[min(times_asked, len(in_this_turn) - 1)].text
        if earlier := [logged for logged in same_calls if logged.turn < turn]:
            return earlier[-1].text
        # A built-in chat is as long as the suite asks, and asking for more turns must not change the earlier ones.
        return same_calls[0].text if same_calls and not self._is_builtin else None


def _logged_results(conversation: Conversation) -> Iterator[_LoggedResult]:
    """Yield each call of the log that has a result. Some logs give several calls the same id."""
    awaiting: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for turn, _, message in conversation.turns():
        if message["role"] == "assistant":
            for call, name_and_arguments in zip(
                message.get("tool_calls", ()), calls_in(message), strict=True
            ):
                awaiting[call["id"]].append(name_and_arguments)
        elif message["role"] == "user":
            awaiting.clear()
        elif message["role"] == "tool" and (calls := awaiting.get(message.get("tool_call_id", ""))):
            name, arguments = calls.pop(0)
            yield _LoggedResult(turn, name, parse_arguments(arguments), message["content"])
