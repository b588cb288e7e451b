"""From what a model wrote to the answer that is scored: when a reply arrives, and again for a stored one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.backends.served.dialect import dialect_class
from attnprobe_harness.backends.served.ending import NO_ANSWER, Ending, ending_of, storable
from attnprobe_harness.scoring.reasoning import Splitter
from attnprobe_harness.spec.models import ModelEntry
from attnprobe_harness.spec.suite import Suite

ONLY_REASONING = (
    f"{NO_ANSWER} All of it is reasoning. If the model ends its reasoning with a mark of its own, give "
    "reasoning_markers in its entry."
)


@dataclass(frozen=True, slots=True)
class Reading:
    """These are columns of the table of replies."""

    finish: str
    response: str | None
    reasoning: str | None
    error: str | None


class Reader:
    """Reads the replies of one model."""

    def __init__(self, entry: ModelEntry, suite: Suite | None = None) -> None:
        self._entry, self._splitter = entry, Splitter.of(entry, suite)

    def read(self, reply: Reply) -> Reading:
        if reply.request.schema is not None and reply.text.lstrip().startswith("{") and not reply.error:
            # It was constrained from its first token, whatever the template opened.
            return Reading(reply.finish, reply.text.strip(), reply.reasoning or None, None)
        ending = Ending(reply.text, reply.finish, reply.error)
        return self._read(ending, reply.reasoning, reply.request.prompt.ending, served=bool(reply.exchange))

    def read_again(self, row: Mapping[str, Any]) -> Reading:
        detail = json.loads(row["detail"])
        ending, reasoning = Ending(detail["raw_reply"], row["finish"]), None
        if detail.get("raw_response"):
            completion = dialect_class(self._entry.backend).read(json.loads(detail["raw_response"]))
            ending = ending_of(completion, detail["max_tokens"], detail["stop"], self._entry)
            reasoning = storable(completion.reasoning)
        return self._read(ending, reasoning, detail["ending"], served="raw_response" in detail)

    def _read(self, ending: Ending, taken_out: str | None, prompt_ending: str, served: bool) -> Reading:
        """`taken_out` is the reasoning that a server gave apart from the text."""
        reasoning, answer = self._splitter.split(ending.text, None if taken_out else prompt_ending)
        reasoning = taken_out or reasoning
        # A local model that says nothing has said all that it has. A server may have lost the answer.
        if served and ending.finish == "stop" and not answer:
            # Asking again would buy the same text, and other markers may find the answer in it.
            if ending.text.strip():
                return Reading("empty", None, reasoning or None, ONLY_REASONING)
            return Reading("error", None, reasoning or None, NO_ANSWER)
        return Reading(ending.finish, None if ending.error else answer, reasoning or None, ending.error)
