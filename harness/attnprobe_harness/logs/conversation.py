"""One conversation, and the tool calls in its messages."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]  # in OpenAI's form
Call = dict[str, Any]  # a name, and its arguments as a dict

# What a parser may leave after a tool's name: a special token and all that follows, "()", or the call's number.
_AFTER_A_NAME = re.compile(r"(?s)(?<=.)(?:<[|｜].*|\(\)|:\d+)\Z")


@dataclass(frozen=True, slots=True, eq=False)
class Conversation:
    id: str
    system: str
    messages: list[Message]  # those after the system prompt
    tools: list[Tool] | None = None
    variables: Any = None  # a request's chat_template_kwargs
    has_provider_tools: bool = False  # It also has tools such as a web search, which `tools` cannot list.
    thread: str | None = None  # the id that its record gives the conversation, which other records may share
    refusals: Sequence[str] = ()  # the texts of the replies that the provider marks as refusals

    def whole(self) -> list[Message]:
        return [{"role": "system", "content": self.system}, *self.messages] if self.system else self.messages

    def turns(self) -> Iterator[tuple[int, int, Message]]:
        """Each message with its turn and its index. Turn N starts at the Nth user message."""
        turn = 0
        for index, message in enumerate(self.messages):
            turn += message["role"] == "user"
            yield turn, index, message

    def prefix_hashes(self) -> Iterator[str]:
        """Of its first message, its first two, and so on."""
        running = hashlib.sha256()
        for message in self.messages:
            running.update(json.dumps([message["role"], message["content"], calls_in(message)]).encode())
            yield running.hexdigest()[:16]


def calls_in(message: Message) -> list[tuple[str, str]]:
    """Each one's name, and its arguments as text."""
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Arguments that are no JSON object are kept as they were written."""
    parsed = parse_arguments(arguments)
    written = arguments if parsed is None else parsed
    text = written if isinstance(written, str) else json.dumps(written, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def parse_arguments(arguments: Any) -> dict[str, Any] | None:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            return None
    return {} if arguments is None else arguments if isinstance(arguments, dict) else None


def bare_name(called: str) -> str:
    """Return a call's name in lower case, without the quotes or the tokens that a parser left on it."""
    return _AFTER_A_NAME.sub("", called.strip()).strip(" \n\"'`").casefold()


def same_tool(wanted: str, called: str) -> bool:
    """Some models and logs put a namespace first, as in functions.issue_refund or default_api:issue_refund."""
    name = wanted.casefold()
    return any(
        written == name or written.endswith((f".{name}", f":{name}", f"/{name}"))
        for written in (called.casefold(), bare_name(called))
    )


def tool_names(tools: Sequence[Tool] | None) -> list[str]:
    return [tool["function"]["name"] for tool in tools or ()]
