"""Finds parts of messages in a prompt, though its chat template may trim, escape, move or drop them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.tokenizer import Mark, Rendered

# Plain letters and digits, which pass through every escape unchanged.
_TAG = re.compile(r"attnprobe(\d+)edge")
Apply = Callable[[Sequence[Message]], str]


def locate(apply: Apply, messages: Sequence[Message], marks: Sequence[Mark]) -> Rendered:
    """Renders them again with a tag at each end of each mark. The prompt itself never holds a tag."""
    text = apply(messages)
    untagged, places = _with_tags(apply, messages, marks) if marks else (text, [])
    if untagged != text:  # the template acts on what a message says, so the tags changed something
        places = [_alone(apply, messages, mark, text) for mark in marks]
    return Rendered(text, places)


def trimmed(messages: Sequence[Message], index: int, start: int = 0) -> Mark | None:
    """A message's content from `start` on, without the white space at its ends."""
    content = messages[index]["content"]
    start, stop = len(content) - len(content[start:].lstrip()), len(content.rstrip())
    return (index, start, stop) if start < stop else None


def _alone(apply: Apply, messages: Sequence[Message], mark: Mark, text: str) -> tuple[int, int] | None:
    """A mark still has its place if all the text before it, or all the text after it, is unchanged."""
    untagged, (place,) = _with_tags(apply, messages, [mark])
    if place is None:
        return None
    (start, stop), shift = place, len(text) - len(untagged)
    if text.startswith(untagged[:stop]):
        return place
    return (start + shift, stop + shift) if text.endswith(untagged[start:]) else None


def _with_tags(
    apply: Apply, messages: Sequence[Message], marks: Sequence[Mark]
) -> tuple[str, list[tuple[int, int] | None]]:
    edges: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, (index, start, stop) in enumerate(marks):
        edges[index] += [(start, 2 * number), (stop, 2 * number + 1)]
    tagged = list(messages)
    for index, own in edges.items():
        content, pieces, done = messages[index]["content"], [], 0
        for offset, edge in sorted(own):
            pieces += [content[done:offset], f"attnprobe{edge}edge"]
            done = offset
        tagged[index] = {**messages[index], "content": "".join([*pieces, content[done:]])}
    pieces = _TAG.split(apply(tagged))
    offsets, offset, counts = {}, 0, Counter(map(int, pieces[1::2]))
    for piece, edge in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
        offset += len(piece)
        if counts[edge] == 1:
            offsets[edge] = offset
    ends = [(offsets.get(2 * number), offsets.get(2 * number + 1)) for number in range(len(marks))]
    return "".join(pieces[::2]), [
        (a, b) if a is not None and b is not None and a < b else None for a, b in ends
    ]
