"""Which conversations are really one, and how short ones are chained into long ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from attnprobe_harness.logs.conversation import Conversation, Message, calls_in


def originals(conversations: Sequence[Conversation], hashes: Sequence[str]) -> list[int]:
    """For each, the longest one that it is the start or a copy of. `hashes` are of their messages.

    A log of requests holds a conversation once for each turn, and those records are no independent evidence.
    """
    ending: dict[tuple[str, str], list[int]] = defaultdict(list)
    for at, (conversation, whole) in enumerate(zip(conversations, hashes, strict=True)):
        ending[conversation.system, whole].append(at)
    found = list(range(len(conversations)))
    for at in sorted(found, key=lambda at: -len(conversations[at].messages)):
        if found[at] == at:
            for prefix in conversations[at].prefix_hashes():
                for shorter in ending.pop((conversations[at].system, prefix), ()):
                    found[shorter] = at
    return found


def with_overlaps(conversations: Sequence[Conversation], wholes: Sequence[int]) -> list[int]:
    """For each, the longest record of the same conversation. `wholes` is what `originals` returned.

    A log may hold a sliding window of a conversation. Such records have one id, and a message in common.
    """
    parents = list(wholes)

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = parents[parents[at]]
            at = parents[at]
        return at

    first_with: dict[tuple[object, ...], int] = {}
    for at, conversation in enumerate(conversations):
        for message in conversation.messages if conversation.thread else ():
            said = conversation.thread, message["role"], message["content"], *calls_in(message)
            roots = root(at), root(first_with.setdefault(said, at))
            longest, other = sorted(roots, key=lambda at: (-len(conversations[at].messages), at))
            parents[other] = longest
    return [root(at) for at in range(len(conversations))]


def turns_in(messages: Sequence[Message]) -> int:
    return sum(message["role"] == "user" for message in messages)


def characters_in(messages: Sequence[Message]) -> int:
    return sum(len(m["content"]) + sum(len(name) + len(text) for name, text in calls_in(m)) for m in messages)


def chained(
    conversations: Sequence[Conversation], size: Callable[[Sequence[Message]], int], wanted: int
) -> Iterator[Conversation]:
    """Chains those with one system prompt, in order, until each chain has the `wanted` size. None is used twice."""
    chains: dict[str, list[Conversation]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for conversation in conversations:
        system = conversation.system
        if size(conversation.messages) >= wanted:
            yield conversation
        elif messages := _answered(conversation.messages):
            chains[system].append(conversation)
            sizes[system] += size(messages)
            if sizes[system] >= wanted:
                del sizes[system]
                yield _joined(chains.pop(system))
    yield from map(_joined, chains.values())


def _answered(messages: list[Message]) -> list[Message]:
    """From the first question to the last answer, so that the roles still alternate across a seam."""
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    answered = [at for at, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m]
    return messages[asked[0] : answered[-1] + 1] if asked and answered else []


def _joined(chain: list[Conversation]) -> Conversation:
    first = chain[0]
    if len(chain) == 1:
        return first
    tools = {tool["function"]["name"]: tool for part in chain for tool in part.tools or ()}
    messages = [message for part in chain for message in _answered(part.messages)]
    return Conversation(f"{first.id}+{len(chain) - 1}", first.system, messages, [*tools.values()] or None)
