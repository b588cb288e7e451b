"""From what a model wrote to the answer that is scored: when a reply arrives, and again for a stored one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.backends.served.dialect import dialect_class
from attnprobe_harness.backends.served.ending import NO_ANSWER, Ending, ending_of, storable
from attnprobe_harness.logs.conversation import Call, tool_names
from attnprobe_harness.prompts.tokenizer import RawCall
from attnprobe_harness.scoring.reasoning import Splitter
from attnprobe_harness.scoring.tool_calls import UnparsedError, as_call, take_calls, take_harmony_calls
from attnprobe_harness.spec.models import ModelEntry
from attnprobe_harness.spec.suite import Suite

ONLY_REASONING = (
    f"{NO_ANSWER} All of it is reasoning. If the model ends its reasoning with a mark of its own, give "
    "reasoning_markers in its entry."
)


UNPARSED = (
    "The reply holds a tool call that cannot be read. `attnprobe show RUN TRIAL --json` has it as raw_reply."
)
CUT_CALL = "The reply reached max_tokens inside a tool call. Raise max_tokens."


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
    offered: Sequence[str]  # the names of the prompt's tools
    served: bool


class Reader:
    """Reads the replies of one model."""

    def __init__(self, entry: ModelEntry, suite: Suite | None = None) -> None:
        self._entry, self._splitter = entry, Splitter.of(entry, suite)
        self._may_call = bool(suite and suite.may_call_tools)

    def read(self, reply: Reply) -> Reading:
        prompt = reply.request.prompt
        if reply.request.schema is not None and reply.text.lstrip().startswith("{") and not reply.error:
            # It was constrained from its first token, whatever the template opened.
            return Reading(reply.finish, reply.text.strip(), reply.reasoning or None, None)
        ending = Ending(
            reply.text if reply.beside_calls is None else reply.beside_calls, reply.finish, reply.error
        )
        served = bool(reply.exchange)
        return self._read(
            _Written(ending, reply.reasoning, reply.calls, prompt.ending, tool_names(prompt.tools), served)
        )

    def read_again(self, row: Mapping[str, Any]) -> Reading:
        detail = json.loads(row["detail"])
        ending = Ending(detail.get("beside_calls", detail["raw_reply"]), detail.get("finish", row["finish"]))
        reasoning, calls = detail.get("raw_reasoning"), detail.get("raw_calls", ())
        if detail.get("raw_response"):
            completion = dialect_class(self._entry.backend).read(json.loads(detail["raw_response"]))
            ending = ending_of(completion, detail["max_tokens"], detail["stop"], self._entry)
            reasoning, calls = storable(completion.reasoning), completion.calls
        served = "raw_response" in detail
        return self._read(
            _Written(ending, reasoning, calls, detail["ending"], detail.get("offered", ()), served)
        )

    def _read(self, written: _Written) -> Reading:
        ending = written.ending
        if ending.error:
            return Reading(ending.finish, None, written.reasoning or None, ending.error)
        try:
            reasoning, answer, calls = self._parts(written)
        except UnparsedError:
            return Reading(
                "unparsed",
                None,
                written.reasoning or None,
                CUT_CALL if ending.finish == "length" else UNPARSED,
            )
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
            answer, found = take_calls(answer, () if calls else written.offered)
            calls += found
        return written.reasoning or reasoning, answer, calls
