"""The schema of a rule's `check_examples`: replies whose verdict is known, on which its check is tested."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator

from attnprobe_harness.logs.conversation import Call, Message, parse_arguments, tool_call
from attnprobe_harness.parsing.base import ConfigModel, OneOrMore, Text, TextOrEmpty, typed_as


def _as_json_object(value: Any) -> str:
    """Return a call's arguments as JSON text, which keeps a rule hashable."""
    arguments = parse_arguments(value)
    if arguments is None:
        raise ValueError("should be the arguments by their names, as in {amount: 150}.")
    return json.dumps(arguments, ensure_ascii=False, default=str)


class ExampleCall(ConfigModel):
    """A tool call in an example. The tool's name alone is a short form."""

    name: Text
    """The tool's name."""
    arguments: Annotated[
        str, BeforeValidator(_as_json_object), typed_as({"type": "object"}, {"type": "string"})
    ] = "{}"
    """The arguments, by their names."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class ExampleReply(ConfigModel):
    """A reply, with what a check may need to know of the conversation before it. Its text alone is a short form."""

    text: TextOrEmpty = ""
    """What the reply says."""
    calls: Annotated[tuple[ExampleCall, ...], OneOrMore] = ()
    """The tool calls that the reply makes."""
    question: TextOrEmpty = ""
    """The user's message that it answers."""
    earlier_calls: Annotated[tuple[Text, ...], OneOrMore] = ()
    """The tools that were called earlier in the conversation."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"text": value}

    def tool_calls(self) -> list[Call]:
        return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in self.calls]

    def history(self) -> list[Message]:
        """Return the messages before the reply."""
        messages: list[Message] = []
        for number, name in enumerate(self.earlier_calls):
            call = tool_call(f"call_{number}", name, {})
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": "", "tool_call_id": call["id"]})
        return [*messages, {"role": "user", "content": self.question}]


class CheckExamples(ConfigModel):
    """Replies on which `plan` and `run` test a rule's check."""

    obeys: Annotated[tuple[ExampleReply, ...], OneOrMore] = ()
    """Replies that keep the rule, which the check must pass."""
    breaks: Annotated[tuple[ExampleReply, ...], OneOrMore] = ()
    """Replies that break the rule, which the check must fail."""
