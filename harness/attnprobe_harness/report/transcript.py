"""Labels the messages of a trial's prompt for a reader, both in the page and in `attnprobe show`."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attnprobe_harness.logs.conversation import NOT_AVAILABLE, Message, calls_in
from attnprobe_harness.store.histories import HistoryReader
from attnprobe_harness.store.meta import RunMeta

NO_REAL_RESULT = "no real result"
# Only this much of the end of a longer message is searched for the words of the model that plays the user.
MAX_SIMULATED_CHARACTERS = 20_000


@dataclass(frozen=True, slots=True)
class LabelledMessage:
    """One message of a prompt."""

    role: str
    label: str  # This names who wrote it, as in "user" or "tool result: find_order".
    text: str
    calls: tuple[tuple[str, str], ...] = ()  # Each is a tool's name, and the arguments as text.


def labelled_history(
    reader: HistoryReader, meta: RunMeta, measurement_id: str, turn: int | None
) -> list[LabelledMessage]:
    """Return the messages that a trial's reply answers. `turn` is the trial's, if it is part of a conversation."""
    messages = reader.messages(measurement_id)
    tool_names = dict(_tool_names_of_results(messages))
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    # The first turn is always the log's, even if a model repeats it later. Compaction may have dropped that turn.
    later_turns = user_indices[max(len(user_indices) - (turn or 1) + 1, 0) :]
    maybe_simulated = set(later_turns) if meta.is_live and meta.suite.user else set()
    labelled = []
    for index, message in enumerate(messages):
        role, text = message["role"], message["content"]
        label = role
        if role == "tool":
            label = f"tool result: {tool_names[index]}" if tool_names[index] else "tool result"
            if meta.is_live and text == NOT_AVAILABLE:
                label += f" ({NO_REAL_RESULT})"
        elif index in maybe_simulated:
            label = _user_label(text, reader.simulated_user_texts, meta)
        labelled.append(LabelledMessage(role, label, text, tuple(calls_in(message))))
    return labelled


def reply_calls(tool_calls: str | None) -> list[tuple[str, str]]:
    """Return the name and the arguments, as text, of each call in a trial's column `tool_calls`."""
    calls = json.loads(tool_calls or "[]")
    return [(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls]


def _tool_names_of_results(messages: Sequence[Message]) -> Iterator[tuple[int, str | None]]:
    """Yield the index of each tool result, with its tool's name if known. Some logs give several calls one id."""
    awaiting: dict[str | None, deque[str]] = defaultdict(deque)
    for index, message in enumerate(messages):
        if message["role"] == "user":
            awaiting.clear()
        for call in message.get("tool_calls", ()):
            awaiting[call.get("id")].append(call["function"]["name"])
        if message["role"] == "tool":
            names = awaiting[message.get("tool_call_id")]
            yield index, names.popleft() if names else message.get("name")


def _user_label(text: str, simulated_texts: frozenset[str], meta: RunMeta) -> str:
    """Return the label of a user's message after the first turn, in a run where a model plays the user.

    Its place does not tell who wrote it, since a user's own compaction may insert a summary or keep any turn. So the
    text is looked up among that model's replies.
    """
    assert meta.suite.user is not None
    rules = meta.suite.rules
    author = f"written by the model {meta.suite.user.model}"
    if text in simulated_texts:
        # A rule's question and a logged message that states a rule are sent as they are, whoever else repeats them.
        is_given = any(text in rule.questions or (rule.quote and rule.matches_in(text)) for rule in rules)
        return "user" if is_given else f"user, {author}"
    # A reminder, the neutral control's prose or the system prompt may stand before the message, in its own paragraph.
    end = text[-MAX_SIMULATED_CHARACTERS:]
    while end := end.partition("\n\n")[2]:
        if end in simulated_texts:
            return f"user, whose last part was {author}"
    return "user"
