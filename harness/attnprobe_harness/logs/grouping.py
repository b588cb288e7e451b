"""Groups logged conversations: finds the records that are of one chat, and chains short chats into long ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from attnprobe_harness.logs.conversation import Conversation, Message, calls_in


def find_complete_records(conversations: Sequence[Conversation], hashes: Sequence[str]) -> list[int]:
    """Return, for each conversation, the index of the longest conversation that starts with all of its messages.

    `hashes` has the last of each conversation's `prefix_hashes`. A log of requests holds a chat once for each
    turn, and those records are not independent evidence.
    """
    indices_by_content: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, (conversation, content_hash) in enumerate(zip(conversations, hashes, strict=True)):
        indices_by_content[conversation.system, content_hash].append(index)
    complete = list(range(len(conversations)))
    longest_first = sorted(complete, key=lambda index: -len(conversations[index].messages))
    for index in longest_first:
        if complete[index] != index:
            continue
        conversation = conversations[index]
        for prefix_hash in conversation.prefix_hashes():
            for contained in indices_by_content.pop((conversation.system, prefix_hash), ()):
                complete[contained] = index
    return complete


def merge_overlapping_records(conversations: Sequence[Conversation], complete: Sequence[int]) -> list[int]:
    """Return, for each conversation, the index of the longest record of the same chat.

    `complete` is what `find_complete_records` returned. A log may also hold sliding windows of a chat. Such
    records have one thread id and a message in common, and are merged here by union-find.
    """
    parents = list(complete)

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_record_with: dict[tuple[object, ...], int] = {}
    for index, conversation in enumerate(conversations):
        if not conversation.thread:
            continue
        for message in conversation.messages:
            message_key = (conversation.thread, message["role"], message["content"], *calls_in(message))
            earlier = first_record_with.setdefault(message_key, index)
            roots = root(index), root(earlier)
            longer, shorter = sorted(roots, key=lambda record: (-len(conversations[record].messages), record))
            parents[shorter] = longer
    return [root(index) for index in range(len(conversations))]


def count_turns(messages: Sequence[Message]) -> int:
    return sum(message["role"] == "user" for message in messages)


def count_characters(messages: Sequence[Message]) -> int:
    """Return the length of the messages' text, with the names and the arguments of their tool calls."""
    total = 0
    for message in messages:
        total += len(message["content"])
        total += sum(len(name) + len(arguments) for name, arguments in calls_in(message))
    return total


def chain_conversations(
    conversations: Sequence[Conversation], size: Callable[[Sequence[Message]], int], wanted: int
) -> Iterator[Conversation]:
    """Join conversations that share a system prompt, in order, until each chain's `size` reaches `wanted`.

    No conversation is used twice. One that is long enough stays as it is, and the chains that stay short come last.
    """
    chains: dict[str, list[Conversation]] = defaultdict(list)
    chain_sizes: dict[str, int] = defaultdict(int)
    for conversation in conversations:
        system = conversation.system
        if size(conversation.messages) >= wanted:
            yield conversation
        elif messages := _complete_exchanges(conversation.messages):
            chains[system].append(conversation)
            chain_sizes[system] += size(messages)
            if chain_sizes[system] >= wanted:
                del chain_sizes[system]
                yield _concatenate(chains.pop(system))
    yield from map(_concatenate, chains.values())


def _complete_exchanges(messages: list[Message]) -> list[Message]:
    """Return the messages from the first question to the last answer, so that roles alternate across a join."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    answers = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and "tool_calls" not in message
    ]
    return messages[questions[0] : answers[-1] + 1] if questions and answers else []


def _concatenate(chain: list[Conversation]) -> Conversation:
    """Return one conversation that has the messages and the tools of all of these."""
    first = chain[0]
    if len(chain) == 1:
        return first
    tools_by_name = {tool["function"]["name"]: tool for part in chain for tool in part.tools or ()}
    return Conversation(
        id=f"{first.id}+{len(chain) - 1}",
        system=first.system,
        messages=[message for part in chain for message in _complete_exchanges(part.messages)],
        tools=list(tools_by_name.values()) or None,
    )
