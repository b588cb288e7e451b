"""The one form in which conversations, tool calls and tool definitions are held, which is OpenAI's chat form."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.records import UnreadableRecordError, as_list, compact_keys, normalize_keys
from attnprobe_harness.parsing.base import canonical_key

Message = dict[str, Any]  # It has a "role" and a text as its "content", and may have "tool_calls".
Tool = dict[str, Any]  # It is {"type": "function", "function": {"name": ..., "parameters": ...}}.
Call = dict[str, Any]  # It has the tool's "name", and its "arguments" as a dict.

NOT_AVAILABLE = "This tool's result is not available."  # It answers a call that has no real result.
NO_ARGUMENTS = {"type": "object", "properties": {}}
# A parser may leave these after a tool's name: a special token and all that follows, "()", or the call's number.
_DEBRIS_AFTER_NAME = re.compile(r"(?s)(?<=.)(?:<[|｜].*|\(\)|:\d+)\Z")


@dataclass(frozen=True, slots=True, eq=False)
class Conversation:
    """A logged or built-in chat. Runs store it by these field names, and hash its messages into ids."""

    id: str
    system: str  # This is the system prompt, or "" if there is none.
    messages: list[Message]  # These follow the system prompt.
    tools: list[Tool] | None = None
    variables: Any = None  # These are the logged request's chat_template_kwargs.
    has_provider_tools: bool = False  # If true, it has tools such as a web search, which `tools` omits.
    thread: str | None = None  # This is the log's id for the chat, which other records of it may share.
    refusals: Sequence[str] = ()  # These are the texts of the replies that the provider marks as refusals.

    def with_system_message(self) -> list[Message]:
        """Return the messages, with the system prompt first if there is one."""
        return [{"role": "system", "content": self.system}, *self.messages] if self.system else self.messages

    def turns(self) -> Iterator[tuple[int, int, Message]]:
        """Yield (turn, index, message) for each message. Turn N starts at the Nth user message."""
        turn = 0
        for index, message in enumerate(self.messages):
            if message["role"] == "user":
                turn += 1
            yield turn, index, message

    def content_hash(self) -> str:
        """Hash the system prompt, the messages and the tools. Thought signatures change no verdict, and stay out."""
        return digest(self.system, list(map(_without_signatures, self.messages)), self.tools)

    def prefix_hashes(self) -> Iterator[str]:
        """Yield a hash of the first message, then one of the first two, and so on."""
        running = hashlib.sha256()
        for message in self.messages:
            running.update(json.dumps([message["role"], message["content"], calls_in(message)]).encode())
            yield running.hexdigest()[:16]


def _without_signatures(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {key: value for key, value in call.items() if key != "extra_content"}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def last_user_index(messages: Sequence[Message]) -> int | None:
    """Return the index of the user's last message, or None if the user says nothing."""
    return next((i for i in reversed(range(len(messages))) if messages[i]["role"] == "user"), None)


def calls_in(message: Message) -> list[tuple[str, str]]:
    """Return the name of each tool that the message calls, with the call's arguments as text."""
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Return an item for a message's "tool_calls". Arguments that are no JSON object are kept as written."""
    parsed = parse_arguments(arguments)
    kept = arguments if parsed is None else parsed
    text = kept if isinstance(kept, str) else json.dumps(kept, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def parse_arguments(arguments: Any) -> dict[str, Any] | None:
    """Return a call's arguments as a dict, or None if they are no JSON object. Empty arguments give {}."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            return None
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else None


def normalize_tool_name(called: str) -> str:
    """Return a call's name in lower case, without the quotes or the tokens that a parser left on it."""
    return _DEBRIS_AFTER_NAME.sub("", called.strip()).strip(" \n\"'`").casefold()


def same_tool(wanted: str, called: str) -> bool:
    """Return whether a call named `called` is a call of the tool named `wanted`.

    Some models and logs put a namespace first, as in functions.issue_refund or default_api:issue_refund.
    """
    name = wanted.casefold()
    return any(
        spelling == name or spelling.endswith((f".{name}", f":{name}", f"/{name}"))
        for spelling in (called.casefold(), normalize_tool_name(called))
    )


def is_one_of(called: str, names: Sequence[str]) -> bool:
    """Return whether a call named `called` is a call of one of these tools."""
    return any(same_tool(name, called) for name in names)


def tool_names(tools: Sequence[Tool] | None) -> list[str]:
    return [tool["function"]["name"] for tool in tools or ()]


def listed_tools(data: Any) -> list[Any]:
    """Return the tool definitions in a list, in a request that holds one, in a lone tool, or in JSON text."""
    if isinstance(data, str):
        try:
            data = json.loads(data.strip() or "[]")
        except (ValueError, RecursionError):
            raise UnreadableRecordError("its tools are not valid JSON") from None
    request = normalize_keys(data)
    tools = request.get("tools", request.get("functions", data))
    if not isinstance(tools, list | tuple):
        tools = [tools] if tools else []
    return [definition for tool in tools for definition in _ungrouped(tool)]


def _ungrouped(tool: Any) -> list[Any]:
    """Return the definitions in one of Gemini's tools, which groups several. Any other tool is a list of one."""
    group = compact_keys(tool)
    if "functiondeclarations" not in group:
        return [tool]
    definitions = []
    for declaration in map(compact_keys, as_list(group.pop("functiondeclarations"))):
        schema = declaration.get("parametersjsonschema") or _as_json_schema(declaration.get("parameters"))
        definitions.append({**declaration, "parameters": schema})
    return definitions + [{"type": provider_tool} for provider_tool in group]


def _as_json_schema(schema: Any) -> Any:
    """Convert Gemini's schema, whose types are in capitals and whose unset keys may be null, to JSON Schema."""
    if isinstance(schema, list):
        return [_as_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _as_json_schema(value)
        for key, value in schema.items()
        if value is not None
    }


def as_function_tool(definition: Any) -> Tool | None:
    """Convert any API's definition of a tool to OpenAI's form, which chat templates take.

    Return None for a tool that is no function, such as a provider's own web search.
    """
    tool = normalize_keys(definition)
    function = normalize_keys(tool["function"]) if "function" in tool else tool
    if not isinstance(function.get("name"), str):
        return None
    if canonical_key(tool.get("type") or "function") not in ("function", "custom"):
        return None
    if "function" in tool:
        return {**tool, "type": "function", "function": function}
    schema = function.get("parameters") or function.get("input_schema") or function.get("inputschema")
    return {
        "type": "function",
        "function": {
            "name": function["name"],
            "description": function.get("description") or "",
            "parameters": schema or NO_ARGUMENTS,
        },
    }
