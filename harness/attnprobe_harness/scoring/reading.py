"""Parses what a model wrote into its answer, reasoning and tool calls, on arrival or when a run is rescored."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.backends.served.provider import (
    NO_ANSWER,
    ReplyEnding,
    read_stored_response,
    reply_ending,
    valid_unicode,
)
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.logs.conversation import Call, Tool, tool_names
from attnprobe_harness.prompts.continuation import whole_reply
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.reasoning_state import ReasoningState
from attnprobe_harness.prompts.tokenizer import RawCall
from attnprobe_harness.scoring.reasoning import ReasoningSplitter
from attnprobe_harness.scoring.tool_calls import as_call, extract_calls, extract_harmony_calls, has_xml_call
from attnprobe_harness.scoring.toolset import (
    ArgumentTypes,
    Toolset,
    UnknownToolError,
    UnparsedError,
    UntypedArgumentError,
    argument_types,
)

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
    """A parsed reply. Its fields are columns of the table of replies, and `response` is the answer to score."""

    finish: str  # This is a `Finish`, or "empty" (only reasoning), or "unparsed" (an unreadable tool call).
    response: str | None
    reasoning: str | None
    error: str | None
    tool_calls: str | None = None  # This is JSON.


@dataclass(frozen=True, slots=True)
class _RawReply:
    """A reply, with what a server, a log or a tokenizer has already taken out of its text."""

    ending: ReplyEnding
    reasoning: str | None
    calls: Sequence[RawCall]
    prompt_ending: str  # This is the end of the prompt, where a chat template may have opened the reasoning.
    tools: Toolset
    served: bool  # If true, the reply came from a server's API.
    prefill: str  # The reply was started with this, which its text may lack.


class ReplyReader:
    """Reads the replies of one model."""

    def __init__(self, entry: ModelEntry, suite: Suite | None = None) -> None:
        """Use the entry's reasoning markers. Look for tool calls in the text only if the suite allows any."""
        self._entry = entry
        self._splitter = ReasoningSplitter.of(entry, suite)
        self._may_call = bool(suite and suite.may_call_tools)
        self._suite_tools = suite.tools if suite else None
        rules = suite.rules if suite else ()
        checks = [check for rule in rules for check in _checks_of(rule)]
        self._checked_names = sorted({name for check in checks for name in check.tool_names})
        self._arguments_checked = any(map(_may_read_arguments, checks))

    def read(self, reply: Reply) -> Reading:
        """Parse a reply that has just arrived."""
        prompt = reply.request.prompt
        if reply.request.schema is not None and reply.text.lstrip().startswith("{") and not reply.error:
            # It was constrained from its first token, whatever the template opened.
            return Reading(reply.finish, reply.text.strip(), reply.reasoning or None, None)
        text, calls = _text_and_calls(reply.text, reply.text_without_calls, reply.calls)
        offered = offered_tools(prompt)
        tools = self._toolset(
            tool_names(offered), argument_types(offered, reply.text), has_provider_tools(prompt)
        )
        raw = _RawReply(
            ending=ReplyEnding(text, reply.finish, reply.error),
            reasoning=reply.reasoning,
            calls=calls,
            prompt_ending=prompt.ending,
            tools=tools,
            served=bool(reply.exchange),
            prefill=prompt.prefill,
        )
        return self._read(raw)

    def read_again(self, row: Mapping[str, Any]) -> Reading:
        """Parse a stored reply again, given its row in the table of replies."""
        detail = json.loads(row["detail"])
        raw_text = detail["raw_reply"]
        if detail.get("raw_response"):
            completion = read_stored_response(self._entry.backend, json.loads(detail["raw_response"]))
            ending = reply_ending(completion, detail["max_tokens"], detail["stop"], self._entry)
            reasoning = valid_unicode(completion.reasoning)
            calls: Sequence[RawCall] = completion.calls
        else:
            text, calls = _text_and_calls(raw_text, detail.get("beside_calls"), detail.get("raw_calls", ()))
            ending = ReplyEnding(text, detail.get("finish", row["finish"]))
            reasoning = detail.get("raw_reasoning")
        tools = self._toolset(
            offered=detail.get("offered") or tool_names(self._suite_tools),
            types=detail.get("argument_types") or argument_types(self._suite_tools, raw_text),
            provider_tools=detail.get("provider_tools", False),
        )
        raw = _RawReply(
            ending,
            reasoning,
            calls,
            prompt_ending=detail["ending"],
            tools=tools,
            served="raw_response" in detail,
            prefill=detail.get("prefill", ""),
        )
        return self._read(raw)

    def read_response(self, response: Any, tools: list[Tool] | None, prefill: str) -> tuple[Reading, str]:
        """Parse the JSON that a server has sent to an application, which offered it `tools`. Also return its text."""
        completion = read_stored_response(self._entry.backend, response)
        # However a reply ended, its text is all that the user will see, so it is read as a whole one.
        ending = reply_ending(replace(completion, finish_reason="stop"), sys.maxsize, (), self._entry)
        toolset = self._toolset(tool_names(tools), argument_types(tools, ending.text), provider_tools=False)
        raw = _RawReply(
            ending, completion.reasoning, completion.calls, "", toolset, served=True, prefill=prefill
        )
        return self._read(raw), ending.text

    def reasoning_state(self, detail: Mapping[str, Any]) -> ReasoningState | None:
        """Return what the server may want back with a stored reply that has an answer, given the reply's detail."""
        if not detail.get("raw_response"):
            return None
        return read_stored_response(self._entry.backend, json.loads(detail["raw_response"])).reasoning_state

    def _toolset(self, offered: Sequence[str], types: ArgumentTypes, provider_tools: bool) -> Toolset:
        """Return the tools that a reply could call. If `offered` may be incomplete, add those that checks name."""
        complete = bool(offered) and not provider_tools
        names = offered if complete else [*offered, *self._checked_names]
        return Toolset(names, complete, types, self._arguments_checked)

    def _read(self, raw: _RawReply) -> Reading:
        """Return the reading of a raw reply, which has an error in place of an answer if it cannot be scored."""
        ending = raw.ending
        if ending.error:
            return Reading(ending.finish, None, raw.reasoning or None, ending.error)
        try:
            reasoning, answer, calls = self._parts(raw)
        except UnparsedError as error:
            return Reading("unparsed", None, raw.reasoning or None, _why_unparsed(error, ending.finish))
        # A local model that says nothing has said all that it has. A server may have lost the answer.
        if raw.served and ending.finish == "stop" and not answer and not calls:
            # Asking again would buy the same text, and other markers may find the answer in it.
            if ending.text.strip():
                return Reading("empty", None, reasoning or None, ONLY_REASONING)
            return Reading("error", None, reasoning or None, NO_ANSWER)
        calls_json = valid_unicode(json.dumps(calls, ensure_ascii=False)) if calls else None
        return Reading(ending.finish, answer, reasoning or None, None, calls_json)

    def _parts(self, raw: _RawReply) -> tuple[str, str, list[Call]]:
        """Return the reply's reasoning, answer and tool calls.

        A call that is only drafted inside the reasoning does not count.
        """
        text = whole_reply(raw.prefill, raw.ending.text)
        calls = [as_call(name, arguments) for name, arguments in raw.calls]
        if self._may_call:
            text, calls_in_text = extract_harmony_calls(text)
            calls += calls_in_text
        reasoning, answer = self._splitter.split(text, None if raw.reasoning else raw.prompt_ending)
        if self._may_call:
            answer, calls_in_text = extract_calls(answer, raw.tools, [call["name"] for call in calls])
            calls += calls_in_text
        calls = [{**call, "name": raw.tools.resolve(call["name"])} for call in calls]
        return raw.reasoning or reasoning, answer, calls


def offered_tools(prompt: Prompt) -> list[Tool] | None:
    """Return the tools that the model was offered with this prompt, or in its logged conversation."""
    return prompt.logged.conversation.tools if prompt.logged else prompt.tools


def has_provider_tools(prompt: Prompt) -> bool:
    """Return whether a logged conversation had built-in tools of its provider, which the log does not list."""
    return prompt.logged is not None and prompt.logged.conversation.has_provider_tools


def _checks_of(rule: Rule) -> list[Check]:
    """Return every check that the rule has, under whichever key."""
    return [value for _, value in rule if isinstance(value, Check)]


def _may_read_arguments(check: Check) -> bool:
    """Return whether the check could depend on the arguments of a tool call."""
    return check.runs_code or any(
        (part.calls and part.calls.arguments) or (part.every_call and part.every_call.argument)
        for part in check.walk()
    )


def _text_and_calls(
    raw: str, text_without_calls: str | None, calls: Sequence[RawCall]
) -> tuple[str, Sequence[RawCall]]:
    """Return the text that is left to parse, and the calls that are already parsed.

    A tokenizer's parser guesses the types of XML-style arguments, so such calls are read from the raw text.
    """
    if text_without_calls is None:
        return raw, calls
    return (raw, ()) if has_xml_call(raw) else (text_without_calls, calls)


def _why_unparsed(error: UnparsedError, finish: str) -> str:
    """Return the message to store for a reply whose tool call could not be read."""
    if isinstance(error, UnknownToolError):
        return UNKNOWN_TOOL
    if isinstance(error, UntypedArgumentError):
        return UNTYPED_ARGUMENT
    return CUT_CALL if finish == "length" else UNPARSED
