"""Loads the conversations of a suite, and finds the points at which a trial can cut each one.

A suite is run in several passes, called repeats. Here each repeat is one conversation, and is known by its index.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.builtin import support_chat
from attnprobe_harness.logs.conversation import Conversation, calls_in
from attnprobe_harness.logs.grouping import (
    chain_conversations,
    count_characters,
    count_turns,
    find_complete_records,
    merge_overlapping_records,
)
from attnprobe_harness.logs.loaded import LoadedLogs
from attnprobe_harness.logs.loading import read_logs
from attnprobe_harness.parsing.quoting import find_quote

BUILTIN_TURNS = 30  # With `turns: all`, a built-in conversation has this many turns.
MAX_BUILTIN_TURNS = 2_000_000  # All the built-in conversations together may have this many.
# This overestimates for every tokenizer, so a conversation sized by it is long enough, and the same on every model.
CHARACTERS_PER_TOKEN = 6
TOKENS_PER_TURN = 50  # This estimates how many turns a built-in conversation needs to reach a length.

MAX_GUESSES = 8  # After this many, `how_many_fit` bisects, since one huge message misleads every guess.
MAX_GROWTH = 8  # A guess is at most this many times what is known to fit, so that little is rendered in vain.


@dataclass(frozen=True, slots=True)
class ReplyPoint:
    """A place in a conversation where the assistant is to reply."""

    turn: int  # Turns count from 1. Each is a user's message and the replies to it.
    step: int  # This counts the turn's replies from 1. It is 0 or less before the user's first message.
    user_index: int  # This is the index of the turn's user message.
    stop: int  # The prompt is the messages before this index.

    @property
    def follows_the_user(self) -> bool:
        """Return whether the reply comes directly after the user's message, and not after a tool's result."""
        return self.stop == self.user_index + 1


@dataclass(frozen=True, slots=True, eq=False)
class Chat:
    """A conversation as one repeat of a suite, with what identifies it."""

    conversation: Conversation  # It has the suite's system prompt and tools, if the suite gives any.
    # A case's id is made from this. It stays the same when other logs are added or the system prompt is edited.
    stable_name: str
    content_hash: str  # This hashes the system prompt, the messages and the tools.
    contained_in: (
        int  # This is the index of the longest chat that this one is a copy or a prefix of, or its own.
    )
    # A log may also hold sliding windows of one conversation. Its records all count as the chat at this index.
    counts_as: int
    _quote_turns: dict[str, int | None] = field(default_factory=dict)

    def quote_turn(self, rule: Rule) -> int | None:
        """Return the turn whose user message first states the rule, 0 for the system prompt, or None for neither."""
        if not rule.quote:
            return 0
        if rule.quote not in self._quote_turns:
            turns = (
                turn
                for turn, _, message in self.conversation.turns()
                if message["role"] == "user" and rule.matches_in(message["content"])
            )
            is_in_system_prompt = count_quotes(rule.quote, self.conversation.system) > 0
            self._quote_turns[rule.quote] = 0 if is_in_system_prompt else next(turns, None)
        return self._quote_turns[rule.quote]

    def shows(self, rule: Rule, point: ReplyPoint) -> bool:
        """Return whether the rule has been stated by that point. A question takes the place of its turn's message."""
        return self.has_stated(rule, point.turn - 1 if rule.questions else point.turn)

    def has_stated(self, rule: Rule, turn: int) -> bool:
        """Return whether the rule stands in the system prompt, or in a user's message up to that turn's."""
        stated = self.quote_turn(rule)
        return stated is not None and stated <= turn

    def question_points(self) -> list[ReplyPoint]:
        """Return the points at which a rule's question can take the place of the user's message."""
        return [
            ReplyPoint(turn, 1, index, index + 1)
            for turn, index, message in self.conversation.turns()
            if message["role"] == "user"
        ]

    def reply_points(self) -> list[ReplyPoint]:
        """Return the points at which the log holds a reply, from the user's first message on."""
        points = []
        user_index = step = 0
        for turn, index, message in self.conversation.turns():
            if message["role"] == "user":
                user_index, step = index, 0
            elif message["role"] == "assistant" and turn:
                step += 1
                points.append(ReplyPoint(turn, step, user_index, index))
        return points

    def opening_reply_points(self) -> list[ReplyPoint]:
        """Return the points of replies before the user's first message. They count as part of turn 1."""
        turns = self.conversation.turns()
        indices = [index for turn, index, message in turns if message["role"] == "assistant" and not turn]
        return [ReplyPoint(1, step, index, index) for step, index in enumerate(indices, 1 - len(indices))]

    def last_turn(self) -> int:
        """Return the turn of the user's last message, or 0 if there is none."""
        turns = self.conversation.turns()
        return max((turn for turn, _, message in turns if message["role"] == "user"), default=0)

    def called_tools(self) -> set[str]:
        """Return the names of the tools that the conversation's replies call."""
        return {name for message in self.conversation.messages for name, _ in calls_in(message)}


@lru_cache(maxsize=1024)
def count_quotes(quote: str, system: str) -> int:
    """Return how often a system prompt holds the quote. Thousands of conversations may share one, so it is cached."""
    return len(find_quote(quote, system))


def load_chats(
    suite: Suite,
    lengths: Sequence[int],
    may_join: bool,
    length_by_repeat: Sequence[int] = (),
    tokens_per_turn: int | None = None,
) -> tuple[list[Chat], LoadedLogs]:
    """Return the suite's chats, one for each repeat, and the log as it was read or generated.

    Built-in and joined conversations are made long enough for the suite's turns, or for the longest of
    `lengths`. Where `length_by_repeat` is given, each built-in one need only reach its own length. With
    `tokens_per_turn`, a built-in one is sized by that and not by its scripted replies.
    """
    source = suite.conversations
    assert source is not None
    last_turn = max(suite.turns) if isinstance(suite.turns, tuple) else 0
    longest = max(lengths, default=0)
    if source.builtin:
        min_turns = last_turn or (1 if lengths else BUILTIN_TURNS)
        # With more repeats than this the suite is refused anyway, so the list need not be longer.
        repeats = min(suite.repeats, MAX_BUILTIN_TURNS + 1)
        log = LoadedLogs(
            _builtin_conversations(suite, min_turns, length_by_repeat or [longest] * repeats, tokens_per_turn)
        )
    else:
        log = read_logs(source.paths(), source.key, source.load_format())
    conversations = [
        replace(logged, system=suite.system_prompt or logged.system, tools=suite.tools or logged.tools)
        for logged in log.conversations
    ]
    if source.join and may_join:
        conversations = _joined(conversations, last_turn, longest)
    return list(_as_chats(conversations, builtin_seed=suite.seed if source.builtin else None)), log


def _builtin_conversations(
    suite: Suite, min_turns: int, lengths: Sequence[int], tokens_per_turn: int | None
) -> list[Conversation]:
    """Generate a support chat of at least `min_turns` for each of the lengths, which are in tokens."""
    if (
        sum(max(min_turns, length // (tokens_per_turn or TOKENS_PER_TURN)) for length in lengths)
        > MAX_BUILTIN_TURNS
    ):
        raise InputError(
            f"The built-in conversations would be over the limit of {MAX_BUILTIN_TURNS:,} turns in all. "
            "Lower repeats, turns or lengths."
        )
    with_calls = bool(suite.conversations and suite.conversations.calls)
    return [
        support_chat(suite.seed, repeat, max(min_turns, length // tokens_per_turn), calls=with_calls)
        if tokens_per_turn
        else support_chat(suite.seed, repeat, min_turns, CHARACTERS_PER_TOKEN * length, with_calls)
        for repeat, length in enumerate(lengths)
    ]


def _joined(conversations: list[Conversation], turns: int, tokens: int) -> list[Conversation]:
    """Chain the distinct conversations into ones of that many turns or, if `turns` is 0, that many tokens."""
    chats = _as_chats(conversations, builtin_seed=None)
    distinct = [chat.conversation for repeat, chat in enumerate(chats) if chat.counts_as == repeat]
    if turns:
        return list(chain_conversations(distinct, count_turns, turns))
    return list(chain_conversations(distinct, count_characters, CHARACTERS_PER_TOKEN * tokens))


def _as_chats(conversations: list[Conversation], builtin_seed: int | None) -> Iterator[Chat]:
    """Yield a `Chat` for each conversation, with its stable name and the conversation that it duplicates, if any.

    A logged one is named by its messages. A built-in one is named by its seed, so that asking for more turns keeps
    the trials of the earlier turns.
    """
    hashes = [["", *conversation.prefix_hashes()][-1] for conversation in conversations]
    contained_in = find_complete_records(conversations, hashes)
    counts_as = merge_overlapping_records(conversations, contained_in)
    copies: Counter[str] = Counter()
    for repeat, (conversation, messages_hash) in enumerate(zip(conversations, hashes, strict=True)):
        copies[messages_hash] += 1
        if builtin_seed is None:
            name = f"{messages_hash} {copies[messages_hash]}"
        else:
            name = f"{conversation.id} {builtin_seed}"
        yield Chat(
            conversation=conversation,
            stable_name=name,
            content_hash=conversation.content_hash(),
            contained_in=contained_in[repeat],
            counts_as=counts_as[repeat],
        )


def how_many_fit(count: int, size: Callable[[int], int], limit: int) -> int:
    """Return how many of `count` ever longer prompts have at most `limit` tokens.

    `size(index)` gives a prompt's length by rendering it, which is slow, so this is an interpolation search.
    """
    if not count:
        return 0
    first_size = size(0)
    if first_size > limit:
        return 0
    low, high = 0, count  # The prompt at `low` fits, and the one at `high` does not.
    index, size_at_index = 0, first_size
    guesses = 0
    while high - low > 1:
        guesses += 1
        slope = (size_at_index - first_size) / index if index else 0
        if slope > 0 and guesses <= MAX_GUESSES:
            guess = index + int((limit - size_at_index) // slope)
        else:
            guess = (low + high) // 2
        index = max(min(guess, high - 1, MAX_GROWTH * (low + 1)), low + 1)
        size_at_index = size(index)
        if size_at_index <= limit:
            low = index
        else:
            high = index
    return high
