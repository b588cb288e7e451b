"""From what a model wrote to the answer that is scored: when a reply arrives, and again for a stored one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.backends.served.ending import NO_ANSWER, Ending, ending_of, storable
from attnprobe_harness.backends.served.provider import provider_class
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.suite import Rule, Suite
from attnprobe_harness.logs.conversation import Call, Tool, tool_names
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.tokenizer import RawCall
from attnprobe_harness.scoring.reasoning import Splitter
from attnprobe_harness.scoring.tool_arguments import ArgumentTypes, argument_types
from attnprobe_harness.scoring.tool_calls import as_call, has_xml_call, take_calls, take_harmony_calls
from attnprobe_harness.scoring.toolset import Toolset, UnknownToolError, UnparsedError, UntypedArgumentError

ONLY_REASONING = (
    f"{NO_ANSWER} All of it is reasoning. If the model ends its reasoning with a mark of its own, give "
    "reasoning_markers in its entry."
)


UNPARSED = (
    "The reply holds a tool call that cannot be read. `attnprobe show RUN TRIAL --json` has it as raw_reply."
)
CUT_CALL = "The reply reached max_tokens inside a tool call. Raise max_tokens."
UNKNOWN_TOOL = "The reply calls a name that matches none of its tools. If that tool exists, list it in tools."
UNTYPED_ARGUMENT = (
    "The reply's tool call has an argument that may or may not be text. Give its type in the schema in tools."
)


@dataclass(frozen=True, slots=True)
class Reading:
    """These are columns of the table of replies."""

    finish: str
    response: str | None
    reasoning: str | None
    error: str | None
    tool_calls: str | None = None  # JSON


@dataclass(frozen=True, slots=True)
class _Written:
    """A reply, with what a server, a log or a tokenizer has already taken out of its text."""

    ending: Ending
    reasoning: str | None
    calls: Sequence[RawCall]
    prompt_ending: str
    tools: Toolset
    served: bool


class Reader:
    """Reads the replies of one model."""

    def __init__(self, entry: ModelEntry, suite: Suite | None = None) -> None:
        self._entry, self._splitter = entry, Splitter.of(entry, suite)
        self._may_call = bool(suite and suite.may_call_tools)
        rules = suite.rules if suite else ()
        self._suite_tools = suite.tools if suite else None
        self._checked_names = sorted(
            {name for rule in rules for check in _checks_of(rule) for name in check.tool_names}
        )
        self._arguments_checked = any(
            check.runs_code or any(part.calls and part.calls.arguments for part in check.walk())
            for rule in rules
            for check in _checks_of(rule)
        )

    def read(self, reply: Reply) -> Reading:
        prompt = reply.request.prompt
        if reply.request.schema is not None and reply.text.lstrip().startswith("{") and not reply.error:
            # It was constrained from its first token, whatever the template opened.
            return Reading(reply.finish, reply.text.strip(), reply.reasoning or None, None)
        text, calls = _text_and_calls(reply.text, reply.text_without_calls, reply.calls)
        offered = offered_tools(prompt)
        tools = self._toolset(
            tool_names(offered), argument_types(offered, reply.text), has_provider_tools(prompt)
        )
        ending, served = Ending(text, reply.finish, reply.error), bool(reply.exchange)
        return self._read(_Written(ending, reply.reasoning, calls, prompt.ending, tools, served))

    def read_again(self, row: Mapping[str, Any]) -> Reading:
        detail = json.loads(row["detail"])
        raw = detail["raw_reply"]
        text, calls = _text_and_calls(raw, detail.get("beside_calls"), detail.get("raw_calls", ()))
        ending, reasoning = Ending(text, detail.get("finish", row["finish"])), detail.get("raw_reasoning")
        if detail.get("raw_response"):
            completion = provider_class(self._entry.backend).read(json.loads(detail["raw_response"]))
            ending = ending_of(completion, detail["max_tokens"], detail["stop"], self._entry)
            reasoning, calls = storable(completion.reasoning), completion.calls
        tools = self._toolset(
            detail.get("offered") or tool_names(self._suite_tools),
            detail.get("argument_types") or argument_types(self._suite_tools, raw),
            detail.get("provider_tools", False),
        )
        served = "raw_response" in detail
        return self._read(_Written(ending, reasoning, calls, detail["ending"], tools, served))

    def _toolset(self, offered: Sequence[str], types: ArgumentTypes, provider_tools: bool) -> Toolset:
        complete = bool(offered) and not provider_tools
        names = offered if complete else [*offered, *self._checked_names]
        return Toolset(names, complete, types, self._arguments_checked)

    def _read(self, written: _Written) -> Reading:
        ending = written.ending
        if ending.error:
            return Reading(ending.finish, None, written.reasoning or None, ending.error)
        try:
            reasoning, answer, calls = self._parts(written)
        except UnparsedError as error:
            return Reading("unparsed", None, written.reasoning or None, _why_unparsed(error, ending.finish))
        # A local model that says nothing has said all that it has. A server may have lost the answer.
        if written.served and ending.finish == "stop" and not answer and not calls:
            # Asking again would buy the same text, and other markers may find the answer in it.
            if ending.text.strip():
                return Reading("empty", None, reasoning or None, ONLY_REASONING)
            return Reading("error", None, reasoning or None, NO_ANSWER)
        called = storable(json.dumps(calls, ensure_ascii=False)) if calls else None
        return Reading(ending.finish, answer, reasoning or None, None, called)

    def _parts(self, written: _Written) -> tuple[str, str, list[Call]]:
        """A call that the model only considers in its reasoning is none."""
        text, calls = written.ending.text, [as_call(name, arguments) for name, arguments in written.calls]
        if self._may_call:
            text, found = take_harmony_calls(text)
            calls += found
        reasoning, answer = self._splitter.split(text, None if written.reasoning else written.prompt_ending)
        if self._may_call:
            answer, found = take_calls(answer, written.tools, [call["name"] for call in calls])
            calls += found
        calls = [{**call, "name": written.tools.resolve(call["name"])} for call in calls]
        return written.reasoning or reasoning, answer, calls


def offered_tools(prompt: Prompt) -> list[Tool] | None:
    return prompt.logged.conversation.tools if prompt.logged else prompt.tools


def has_provider_tools(prompt: Prompt) -> bool:
    return prompt.logged is not None and prompt.logged.conversation.has_provider_tools


def _checks_of(rule: Rule) -> list[Check]:
    """Return every check that the rule has, under whichever key."""
    return [value for _, value in rule if isinstance(value, Check)]


def _text_and_calls(
    raw: str, beside_calls: str | None, calls: Sequence[RawCall]
) -> tuple[str, Sequence[RawCall]]:
    """A tokenizer's parser types XML-style arguments by their look, so such calls are read from the raw text."""
    if beside_calls is None:
        return raw, calls
    return (raw, ()) if has_xml_call(raw) else (beside_calls, calls)


def _why_unparsed(error: UnparsedError, finish: str) -> str:
    if isinstance(error, UnknownToolError):
        return UNKNOWN_TOOL
    if isinstance(error, UntypedArgumentError):
        return UNTYPED_ARGUMENT
    return CUT_CALL if finish == "length" else UNPARSED
