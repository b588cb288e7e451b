"""From what a model wrote to the answer that is scored: when a reply arrives, and again for a stored one."""

from __future__ import annotations

import json
import sqlite3
import warnings
from dataclasses import asdict, dataclass

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.backends.served.dialect import dialect_class
from attnprobe_harness.backends.served.ending import NO_ANSWER, UNKNOWN_FINISH, Ending, ending_of, storable
from attnprobe_harness.hashing import digest
from attnprobe_harness.schema.yaml_file import validate
from attnprobe_harness.scoring.reasoning import Splitter
from attnprobe_harness.spec.models import ModelEntry
from attnprobe_harness.spec.suite import Suite
from attnprobe_harness.store.folder import RunFolder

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

    @property
    def hash(self) -> str:
        return digest(self.finish, self.response)


class Reader:
    """Reads the replies of one model."""

    def __init__(self, entry: ModelEntry, suite: Suite | None = None) -> None:
        self._entry, self._splitter = entry, Splitter.of(entry, suite)

    @classmethod
    def of_run(cls, run: RunFolder, suite: Suite) -> Reader:
        return cls(validate(run.description()["entry"], ModelEntry, str(run.path)), suite)

    def read(self, reply: Reply) -> Reading:
        if reply.request.schema is not None and reply.text.lstrip().startswith("{") and not reply.error:
            # It was constrained from its first token, whatever the template opened.
            return Reading(reply.finish, reply.text.strip(), reply.reasoning or None, None)
        ending = Ending(reply.text, reply.finish, reply.error)
        return self._read(ending, reply.reasoning, reply.request.prompt.ending, served=bool(reply.exchange))

    def read_again(self, row: sqlite3.Row) -> Reading:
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


def read_replies_again(run: RunFolder, suite: Suite) -> None:
    """Brings the trials' stored answers in step with the markers as they are now. Call it inside a transaction."""
    reader, database = Reader.of_run(run, suite), run.database
    rows = database.execute(
        "SELECT * FROM replies WHERE (finish IN ('stop', 'length', 'empty') OR instr(error, ?) = 1) "
        "AND request_id IN (SELECT request_id FROM trials)",
        (UNKNOWN_FINISH,),
    )
    readings = (
        (
            row["request_id"],
            Reading(row["finish"], row["response"], row["reasoning"], row["error"]),
            reader.read_again(row),
        )
        for row in rows
    )
    dropped = 0
    for request_id, old, new in [(request_id, old, new) for request_id, old, new in readings if old != new]:
        database.execute(
            "UPDATE replies SET finish = :finish, response = :response, reasoning = :reasoning, error = :error "
            "WHERE request_id = :request_id",
            {**asdict(new), "request_id": request_id},
        )
        if new.hash == old.hash:
            continue
        # A probe followed the raw reply, and still stands. A judge was shown the old answer.
        database.execute(
            "UPDATE probes SET reply_hash = ? WHERE request_id = ? AND reply_hash = ?",
            (new.hash, request_id, old.hash),
        )
        dropped += database.execute(
            "DELETE FROM assessments WHERE kind = 'judge' "
            "AND trial_id IN (SELECT trial_id FROM trials WHERE request_id = ?)",
            (request_id,),
        ).rowcount
    if dropped:
        warnings.warn(
            f"The judge's verdicts on {dropped:,} trials no longer count, since their answers now read differently "
            "from what it was shown. `attnprobe score RUN --judge MODEL` asks it about those again.",
            stacklevel=2,
        )
