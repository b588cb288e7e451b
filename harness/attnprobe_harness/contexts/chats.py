"""The conversations of a suite, and the points at which a trial can cut one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.builtin import support_chat
from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.logs.grouping import (
    chain_conversations,
    count_characters,
    count_turns,
    find_complete_records,
    merge_overlapping_records,
)
from attnprobe_harness.logs.loading import LoadedLogs, read_logs

BUILTIN_TURNS = 30  # with turns: all
MOST_BUILTIN_TURNS = 2_000_000  # of all its conversations together
CHARACTERS_A_TOKEN = (
    6  # more than any tokenizer gets, so that a chain is long enough and the same on every model
)
TOKENS_A_TURN = 50


@dataclass(frozen=True, slots=True)
class Point:
    """A place where a reply is due."""

    turn: int
    step: int  # 1 for the turn's first reply, and less for a reply that comes before the user's first message
    asked: int  # the index of the turn's user message
    stop: int  # the prompt is the messages before this index

    @property
    def follows_the_user(self) -> bool:
        return self.stop == self.asked + 1


@dataclass(frozen=True, slots=True, eq=False)
class Chat:
    conversation: Conversation  # with the suite's system prompt and tools, if it has any
    name: (
        str  # what a case's id is made of: the same when other logs are added, or the system prompt is edited
    )
    key: str  # hashes all of it
    whole: int  # the chat that it is a copy or the start of, or else its own number
    original: int  # the chat that it counts as one with: `whole`, or another window of the same conversation

    def questions(self) -> list[Point]:
        """Where a question can take the place of the user's message."""
        turns = self.conversation.turns()
        return [Point(turn, 1, at, at + 1) for turn, at, message in turns if message["role"] == "user"]

    def replies(self) -> list[Point]:
        """Where the log holds one. A greeting before the user's first message is in no turn."""
        points, asked, step = [], 0, 0
        for turn, at, message in self.conversation.turns():
            if message["role"] == "user":
                asked, step = at, 0
            elif message["role"] == "assistant" and turn:
                step += 1
                points.append(Point(turn, step, asked, at))
        return points

    def opening_replies(self) -> list[Point]:
        """Return the replies that come before the user's first message. They count as part of turn 1."""
        turns = self.conversation.turns()
        stops = [at for turn, at, message in turns if message["role"] == "assistant" and not turn]
        return [Point(1, step, at, at) for step, at in enumerate(stops, 1 - len(stops))]


def chats_of(
    suite: Suite, lengths: Sequence[int], may_join: bool, by_repeat: Sequence[int] = ()
) -> tuple[list[Chat], LoadedLogs]:
    """And the log, as it was read. `by_repeat` is the length that each built-in chat needs, if not the longest."""
    assert suite.conversations is not None
    turns = max(suite.turns) if isinstance(suite.turns, tuple) else 0
    characters = CHARACTERS_A_TOKEN * max(lengths, default=0)
    if suite.conversations.builtin:
        needed = by_repeat or [max(lengths, default=0)] * min(suite.repeats, MOST_BUILTIN_TURNS + 1)
        log = LoadedLogs(_generated(suite, turns or (1 if lengths else BUILTIN_TURNS), needed))
    else:
        log = read_logs(suite.conversations.paths(), suite.conversations.key)
    found = [
        replace(one, system=suite.system_prompt or one.system, tools=suite.tools or one.tools)
        for one in log.conversations
    ]
    if suite.conversations.join and may_join:
        distinct = [chat.conversation for at, chat in enumerate(_chats(found, None)) if chat.original == at]
        found = list(
            chain_conversations(distinct, count_turns if turns else count_characters, turns or characters)
        )
    return list(_chats(found, suite.seed if suite.conversations.builtin else None)), log


def _generated(suite: Suite, turns: int, lengths: Sequence[int]) -> list[Conversation]:
    if sum(max(turns, length // TOKENS_A_TURN) for length in lengths) > MOST_BUILTIN_TURNS:
        raise InputError(
            f"The built-in conversations would be over the limit of {MOST_BUILTIN_TURNS:,} turns in all. "
            "Lower repeats, turns or lengths."
        )
    calls = bool(suite.conversations and suite.conversations.calls)
    return [
        support_chat(suite.seed, number, turns, CHARACTERS_A_TOKEN * length, calls)
        for number, length in enumerate(lengths)
    ]


def _chats(conversations: list[Conversation], seed: int | None) -> Iterator[Chat]:
    """A generated one is named by its `seed`, so that asking for more turns keeps the trials of the earlier ones."""
    hashes, seen = [["", *one.prefix_hashes()][-1] for one in conversations], Counter[str]()
    wholes = find_complete_records(conversations, hashes)
    units = merge_overlapping_records(conversations, wholes)
    for one, content, whole, original in zip(conversations, hashes, wholes, units, strict=True):
        seen[content] += 1
        name = f"{content} {seen[content]}" if seed is None else f"{one.id} {seed}"
        yield Chat(one, name, digest(one.system, one.messages, one.tools), whole, original)
