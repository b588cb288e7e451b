"""Orders and marks requests so that a provider's prompt cache hits.

A provider caches a prefix only once a request has ended there and been answered. Anthropic finds it again only within
20 blocks of a mark, so a later turn of a conversation also marks the place where the earlier one ended.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from attnprobe_harness.backends.protocol import SMALLEST_CACHED_PROMPT, Request
from attnprobe_harness.logs.conversation import Message, calls_in
from attnprobe_harness.prompts.prompt import Prompt

# No further prompt is built while those that wait have this many tokens, at four bytes each.
MOST_WAITING_TOKENS = 25_000_000


class CacheAwareQueue:
    """Holds a request back while an earlier one is still writing the start of its prompt to the cache."""

    def __init__(self, requests: Iterator[Request], follow_ups: deque[Request], contexts: set[int]) -> None:
        """`contexts` has a hash of each context that the server has been sent. The queue adds to it."""
        self._requests = requests
        self._follow_ups = follow_ups
        self._contexts = contexts
        self._released: deque[Request] = deque()
        self._waiting_for: dict[int, list[Request]] = {}  # Its keys are the contexts that are not cached yet.
        self._written_by: dict[str, int] = {}  # This has those contexts, by their first request's id.
        self._waiting_tokens = 0

    def take(self) -> Request | None:
        """Return the next request to send, or None if all are sent or waiting. Follow-ups come first."""
        while not self._follow_ups and not self._released:
            request = next(self._requests, None) if self._waiting_tokens < MOST_WAITING_TOKENS else None
            if request is None:
                return None
            self._add(request)
        return (self._follow_ups or self._released).popleft()

    def release(self, answered: Request) -> None:
        """Let go of the requests that were waiting for this one."""
        if answered.id in self._written_by:
            waiting = self._waiting_for.pop(self._written_by.pop(answered.id))
            self._released += waiting
            self._waiting_tokens -= sum(len(request.prompt) for request in waiting)

    def _add(self, request: Request) -> None:
        """Put the request behind the one that writes its longest known prefix, or else release it."""
        if len(request.prompt) < SMALLEST_CACHED_PROMPT or not request.prompt.context_end:
            self._released.append(request)
            return
        *earlier, context = _prefix_hashes(request.prompt, *request.prompt.context_end)
        longest_known = context
        if context not in self._contexts:
            known = [index for index, prefix in enumerate(earlier) if prefix in self._contexts]
            if known:
                request = replace(request, cached_through=known[-1])
                longest_known = earlier[known[-1]]
        if longest_known in self._waiting_for:
            self._waiting_for[longest_known].append(request)
            self._waiting_tokens += len(request.prompt)
        else:
            self._released.append(request)
        if context not in self._contexts:
            self._contexts.add(context)
            self._written_by[request.id] = context
            self._waiting_for[context] = []


def _prefix_hashes(prompt: Prompt, last_index: int, end: int) -> Iterator[int]:
    """Yield a hash of the prompt up to the end of each message. The last message counts up to the character `end`."""
    running = hash(str(prompt.tools))
    for index, message in enumerate(prompt.messages[: last_index + 1]):
        content = message["content"][:end] if index == last_index else message["content"]
        running = hash((running, message["role"], content, *calls_in(message)))
        yield running


def with_cache_marks(
    messages: list[Message], request: Request, mark: dict[str, Any], may_split: bool
) -> list[Message]:
    """Return the request's messages with `mark` on the system prompt, the last cached turn and the context's end.

    Where the context ends inside a message, that is split into two blocks only if `may_split`. A server that joins
    blocks with a character of its own would spoil an exact token count.
    """
    if not (request.has_shared_prefix and request.prompt.context_end):
        return messages
    whole = [0 if messages[0]["role"] == "system" else None, request.cached_through]
    ends = {index: len(messages[index]["content"]) for index in whole if index is not None}
    context_index, context_end = request.prompt.context_end
    ends[context_index] = context_end
    marked = list(messages)
    for index, end in ends.items():
        content = messages[index]["content"]
        if content.strip() and (may_split or end == len(content)):
            rest = [{"type": "text", "text": content[end:]}] if end < len(content) else []
            blocks = [{"type": "text", "text": content[:end], **mark}, *rest]
            marked[index] = {**messages[index], "content": blocks}
    return marked
