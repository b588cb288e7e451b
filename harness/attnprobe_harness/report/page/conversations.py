"""Collects the conversations that the page's trials answer, within a budget of their own.

Trials of one conversation share most of their messages, so each message is stored once, and a conversation is a list
of indices. templates/conversation.js reads both.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.parsing.quoting import quote_pattern
from attnprobe_harness.prompts.prompt_spec import CANARY_PATTERN
from attnprobe_harness.report.page.script_data import to_json
from attnprobe_harness.report.transcript import LabelledMessage, labelled_history
from attnprobe_harness.store.histories import HistoryReader, OpenHistories
from attnprobe_harness.store.tables import RunTables

BUDGET_BYTES = 4_000_000
# A message that is stored already costs no room, but it takes time to read. These two limits bound that time.
MAX_CONVERSATIONS = 2000
MAX_CHARACTERS_READ = 100_000_000
CHARACTERS_PER_MESSAGE = 200  # Reading a message takes about as long as reading this many characters.

# A longer text keeps its start, its end and the words of rules. Many conversations share one system prompt.
MAX_SYSTEM_CHARACTERS = 20_000
MAX_TEXT_CHARACTERS = 3000
MAX_RULE_PASSAGES = 50
CHARACTERS_AROUND_A_RULE = 100
# A longer conversation keeps its opening, the first message that states the rule, and its end.
MAX_MESSAGES = 200
MAX_CONVERSATION_CHARACTERS = 100_000
OPENING_MESSAGES = 3
OMISSION_NOTICE = "[… {count:,} {unit} left out. attnprobe show prints them.]"


def rule_pattern(wordings: Iterable[str]) -> str:
    """Return a regex that finds any of the wordings in a prompt. Both Python and JavaScript read it."""
    patterns = (
        quote_pattern(wording) for wording in sorted(set(wordings), key=lambda text: (-len(text), text))
    )
    canary = re.escape(CANARY)
    return "|".join(patterns).replace(canary, f"(?:{CANARY_PATTERN}|{canary})")


@dataclass(frozen=True, slots=True)
class TrialPlace:
    """Where a trial's conversation is stored, and which words in it are the rule's."""

    tables: RunTables
    measurement_id: str
    turn: int | None
    rule_pattern: str


class PageConversations:
    """The conversations of one page. It opens their runs on `stack`, when they are first needed."""

    def __init__(self, wordings: Iterable[str], stack: ExitStack) -> None:
        """`wordings` are those of all the page's rules, so that a long text is clipped alike for each of them."""
        self._any_rule = re.compile(rule_pattern(wordings))
        self._stack = stack
        self._readers: dict[OpenHistories, HistoryReader] = {}
        self.messages: list[list[object]] = []  # Each has the arguments of `addMessage` in conversation.js.
        self._indices: dict[LabelledMessage, int] = {}
        self._bytes_left = BUDGET_BYTES
        self._conversations_left = MAX_CONVERSATIONS
        self._characters_left = MAX_CHARACTERS_READ

    @property
    def is_full(self) -> bool:
        return min(self._bytes_left, self._conversations_left, self._characters_left) <= 0

    def add(self, trial: TrialPlace) -> list[int] | None:
        """Store a trial's conversation, and return its messages' indices, or None if it does not fit."""
        messages = labelled_history(
            self._reader(trial.tables), trial.tables.meta, trial.measurement_id, trial.turn
        )
        self._conversations_left -= 1
        self._characters_left -= sum(len(message.text) + CHARACTERS_PER_MESSAGE for message in messages)

        kept = list(_without_the_middle(messages, trial.rule_pattern))
        new_records = {message: self._record(message) for message in kept if message not in self._indices}
        new_indices = {message: len(self.messages) + number for number, message in enumerate(new_records)}
        indices = [
            new_indices[message] if message in new_indices else self._indices[message] for message in kept
        ]
        self._bytes_left -= len(to_json([indices, *new_records.values()]))
        if self._bytes_left < 0:
            return None
        self._indices |= new_indices
        self.messages += new_records.values()
        return indices

    def _reader(self, tables: RunTables) -> HistoryReader:
        assert tables.histories is not None
        if tables.histories not in self._readers:
            self._readers[tables.histories] = self._stack.enter_context(tables.histories())
        return self._readers[tables.histories]

    def _record(self, message: LabelledMessage) -> list[object]:
        text = self._clipped(message.text, _max_characters(message))
        calls = [[name, self._clipped(arguments, MAX_TEXT_CHARACTERS)] for name, arguments in message.calls]
        return [message.role, message.label, text, calls]

    def _clipped(self, text: str, limit: int) -> str:
        """Return a long text's start, its end and its rules, with a notice in place of each part between them."""
        if len(text) <= limit:
            return text
        rules = [
            (match.start() - CHARACTERS_AROUND_A_RULE, match.end() + CHARACTERS_AROUND_A_RULE)
            for match in self._any_rule.finditer(text)
        ]
        end = (len(text) - limit // 3, len(text))
        kept_to = 2 * limit // 3
        pieces = [text[:kept_to]]
        for start, stop in sorted([*rules[:MAX_RULE_PASSAGES], end]):
            if start - kept_to > len(OMISSION_NOTICE):
                pieces.append(f"\n{OMISSION_NOTICE.format(count=start - kept_to, unit='characters')}\n")
                kept_to = start
            pieces.append(text[kept_to:stop])
            kept_to = max(kept_to, stop)
        return "".join(pieces)


def _max_characters(message: LabelledMessage) -> int:
    return MAX_SYSTEM_CHARACTERS if message.role == "system" else MAX_TEXT_CHARACTERS


def _clipped_length(message: LabelledMessage) -> int:
    """Return about how many characters the page keeps of a message."""
    in_calls = sum(min(len(arguments), MAX_TEXT_CHARACTERS) for _, arguments in message.calls)
    return min(len(message.text), _max_characters(message)) + in_calls


def _without_the_middle(messages: Sequence[LabelledMessage], pattern: str) -> Iterator[LabelledMessage]:
    """Yield the messages of a conversation, with a notice in place of each run that is left out of a long one."""
    end_start, characters = len(messages), 0
    while end_start and len(messages) - end_start < MAX_MESSAGES and characters < MAX_CONVERSATION_CHARACTERS:
        end_start -= 1
        characters += _clipped_length(messages[end_start])
    stating_the_rule = (index for index in range(end_start) if re.search(pattern, messages[index].text))
    opening = range(min(OPENING_MESSAGES, end_start))
    next_index = 0
    for index in sorted({*opening, next(stating_the_rule, 0), *range(end_start, len(messages))}):
        if index - next_index == 1:  # A notice would take the room of the one message that it stands for.
            yield messages[next_index]
        elif index > next_index:
            yield LabelledMessage(
                "notice", "", OMISSION_NOTICE.format(count=index - next_index, unit="messages")
            )
        yield from messages[index : index + 1]
        next_index = index + 1
