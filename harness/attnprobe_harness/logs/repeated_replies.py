"""Finds the replies that a log holds more than once, as a log of requests does in each later request's history."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

from attnprobe_harness.logs.conversation import Conversation, Message, calls_in


def without_repeats(
    conversations: Sequence[Conversation], are_requests: Sequence[bool]
) -> tuple[list[Conversation], list[int]]:
    """Return the conversations without the requests that later ones continue.

    The second list says, for each one that is left, how many of its first messages are counted in another.
    """
    message_keys = [list(map(_message_key, conversation.messages)) for conversation in conversations]
    prefix_keys = [
        list(accumulate(keys, lambda prefix, key: hash((prefix, key)), initial=0)) for keys in message_keys
    ]
    copies = _find_copies(conversations, are_requests, prefix_keys)
    distinct = [index for index in range(len(conversations)) if index not in copies]
    continued = _find_continued(conversations, are_requests, prefix_keys, distinct)
    threads = _find_threads(conversations, prefix_keys, [index for index in distinct if are_requests[index]])
    conversations = [
        replace(conversation, thread=threads[index])
        if index in threads and not conversation.thread
        else conversation
        for index, conversation in enumerate(conversations)
    ]
    overlaps = _find_overlaps(
        conversations, message_keys, [index for index in distinct if index not in continued]
    )
    kept = [index for index in distinct if not (are_requests[index] and index in continued)]
    repeated = [len(message_keys[index]) if index in continued else overlaps.get(index, 0) for index in kept]
    return [conversations[index] for index in kept], repeated


def _message_key(message: Message) -> int:
    """Return a hash of what a message says. It is compared only within this process."""
    return hash((message["role"], message["content"], *calls_in(message)))


def _find_copies(
    conversations: Sequence[Conversation], are_requests: Sequence[bool], prefix_keys: list[list[int]]
) -> set[int]:
    """Return the requests that have the id and the content of an earlier one, as in exports that overlap."""
    first: dict[Hashable, int] = {}
    return {
        index
        for index, conversation in enumerate(conversations)
        if are_requests[index]
        and first.setdefault((conversation.id, conversation.system, prefix_keys[index][-1]), index) != index
    }


def _find_continued(
    conversations: Sequence[Conversation],
    are_requests: Sequence[bool],
    prefix_keys: list[list[int]],
    indices: list[int],
) -> set[int]:
    """Return the records whose messages a longer record starts with.

    Each longer one accounts for only one of several equal records, since the others are chats that ended there.
    """

    def scope(index: int) -> Hashable:
        # A gateway may give each request a session of its own, so only whole chats are told apart by their ids.
        conversation = conversations[index]
        return conversation.system, are_requests[index] or conversation.thread

    equal_records: dict[Hashable, list[int]] = defaultdict(list)
    for index in indices:
        equal_records[scope(index), prefix_keys[index][-1]].append(index)
    continuations: dict[Hashable, int] = defaultdict(int)
    for index in indices:
        own_scope = scope(index)
        starts = ((own_scope, prefix) for prefix in reversed(prefix_keys[index][1:-1]))
        if longest_start := next((start for start in starts if start in equal_records), None):
            continuations[longest_start] += 1

    continued: set[int] = set()
    for start, count in continuations.items():
        records = equal_records[start]
        first = conversations[records[0]]
        if first.messages[-1]["role"] != "assistant":
            continued.update(records)  # A request that was sent again adds no reply.
        elif are_requests[records[0]] or first.thread or count <= len(records):
            # Otherwise this is a short chat, and more chats than it could lead to happen to open alike.
            continued.update(records[:count])
    return continued


def _find_threads(
    conversations: Sequence[Conversation], prefix_keys: list[list[int]], requests: list[int]
) -> dict[int, str]:
    """Return a shared id for requests that go back to one reply, as after a retry or a changed system prompt."""
    requests_by_content: dict[int, list[int]] = defaultdict(list)
    for index in requests:
        requests_by_content[prefix_keys[index][-1]].append(index)
    threads: dict[int, str] = {}
    for index in sorted(requests, key=lambda index: len(prefix_keys[index])):
        history = conversations[index].messages[:-1]
        ends = (end for end in range(len(history), 0, -1) if history[end - 1]["role"] == "assistant")
        previous = requests_by_content.get(prefix_keys[index][next(ends, 0)], [])
        if len(previous) == 1 and previous != [
            index
        ]:  # A reply that was given several times may be of any chat.
            start = conversations[previous[0]]
            threads[index] = threads.setdefault(previous[0], start.thread or f"{start.id} {previous[0]}")
    return threads


def _find_overlaps(
    conversations: Sequence[Conversation], message_keys: list[list[int]], indices: list[int]
) -> dict[int, int]:
    """Return, by record, how many of its first messages another record of its thread has too, as windows do.

    A reply counts in the record that has the fewest messages after it, which is the one that it was written for.
    """

    def replies(index: int) -> list[tuple[Hashable, int]]:
        """Return a key for each reply and the message before it, with the number of messages up to its end."""
        conversation, keys = conversations[index], message_keys[index]
        return [
            ((conversation.thread, *keys[max(end - 2, 0) : end]), end)
            for end, message in enumerate(conversation.messages, 1)
            if message["role"] == "assistant"
        ]

    threaded = [index for index in indices if conversations[index].thread]
    owners: dict[Hashable, tuple[int, int, int]] = {}
    for index in threaded:
        for key, end in replies(index):
            place = len(message_keys[index]) - end, index, end
            owners[key] = min(owners.get(key, place), place)
    overlaps = {}
    for index in threaded:
        keys = message_keys[index]
        for key, end in reversed(replies(index)):
            _, owner, owner_end = owners[key]
            # All of the history must match, since the same reply after another one may get another verdict.
            is_candidate = owner != index and end < len(keys) and end <= owner_end
            if is_candidate and message_keys[owner][owner_end - end : owner_end] == keys[:end]:
                overlaps[index] = end
                break
    return overlaps
