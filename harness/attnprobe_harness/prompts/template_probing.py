"""Learns how a chat template behaves by rendering test messages with it.

A template is a program that may trim, escape, move or drop what it is given. `locate` finds where parts of the
messages end up, and `probe_traits` finds what the template keeps of an agent's conversation.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message, tool_call
from attnprobe_harness.prompts.tokenizer import LocatedText, MessageRange, TemplateTraits, Tokenizer

ApplyTemplate = Callable[[Sequence[Message]], str]

# A tag is plain letters and digits, which pass through every escape unchanged.
_TAG = re.compile(r"attnprobe(\d+)edge")

_SAMPLE_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "find_weather", "description": "Sampletool.", "parameters": _SAMPLE_PARAMETERS},
}
SAMPLE_QUESTION: Message = {"role": "user", "content": "Hello"}
SAMPLE_ANSWER: Message = {"role": "assistant", "content": "Done."}


def locate(apply: ApplyTemplate, messages: Sequence[Message], marks: Sequence[MessageRange]) -> LocatedText:
    """Render the messages, and find each marked range in the result.

    The messages are rendered a second time with a tag at each end of each range. The returned text holds no tag.
    """
    text = apply(messages)
    if not marks:
        return LocatedText(text, [])
    located = _render_with_tags(apply, messages, marks)
    if located.text == text:
        return LocatedText(text, located.ranges)
    # The template acts on what a message says, so the tags have changed something.
    return LocatedText(text, [_locate_alone(apply, messages, mark, text) for mark in marks])


def _locate_alone(
    apply: ApplyTemplate, messages: Sequence[Message], mark: MessageRange, text: str
) -> tuple[int, int] | None:
    """Return where one range is in `text`, provided that its tags change nothing before it or nothing after it."""
    located = _render_with_tags(apply, messages, [mark])
    (place,) = located.ranges
    if place is None:
        return None
    start, stop = place
    if text.startswith(located.text[:stop]):
        return place
    shift = len(text) - len(located.text)
    return (start + shift, stop + shift) if text.endswith(located.text[start:]) else None


def _render_with_tags(
    apply: ApplyTemplate, messages: Sequence[Message], marks: Sequence[MessageRange]
) -> LocatedText:
    """Render the messages with their ranges tagged. Return the text without the tags, and where those stood."""
    pieces = _TAG.split(apply(_with_tags(messages, marks)))
    texts = pieces[::2]
    tags = [int(tag) for tag in pieces[1::2]]
    tag_counts = Counter(tags)
    offsets = {}
    offset = 0
    for text_before, tag in zip(texts, tags, strict=False):
        offset += len(text_before)
        if tag_counts[tag] == 1:  # A range that the template repeats has no single place.
            offsets[tag] = offset
    places = []
    for number in range(len(marks)):
        start, stop = offsets.get(2 * number), offsets.get(2 * number + 1)
        places.append((start, stop) if start is not None and stop is not None and start < stop else None)
    return LocatedText("".join(texts), places)


def _with_tags(messages: Sequence[Message], marks: Sequence[MessageRange]) -> list[Message]:
    """Return the messages with tag 2n at the start of range n, and tag 2n + 1 at its end."""
    tags_by_message: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, (index, start, stop) in enumerate(marks):
        tags_by_message[index] += [(start, 2 * number), (stop, 2 * number + 1)]
    tagged = list(messages)
    for index, tags in tags_by_message.items():
        content = messages[index]["content"]
        pieces = []
        copied_to = 0
        for offset, tag in sorted(tags):
            pieces += [content[copied_to:offset], f"attnprobe{tag}edge"]
            copied_to = offset
        tagged[index] = {**messages[index], "content": "".join([*pieces, content[copied_to:]])}
    return tagged


def sample_call(*ids: str) -> Message:
    """Return a reply that calls `SAMPLE_TOOL` once for each of the call ids."""
    calls = [tool_call(call_id, "find_weather", {"city": f"Samplecity{n}"}) for n, call_id in enumerate(ids)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def probe_traits(tokenizer: Tokenizer) -> TemplateTraits:
    """Return what the chat template supports, judged by which sample words survive in its prompts."""
    with_tool = tokenizer.with_tools([SAMPLE_TOOL])

    def shows(word: str, messages: Sequence[Message]) -> bool:
        try:
            return word in with_tool.apply([SAMPLE_QUESTION, *messages])
        except InputError:
            return False

    one_call = _sample_tool_use("call00001")
    two_calls = _sample_tool_use("call00001", "call00002")
    long_call_id = _sample_tool_use("call_of_any_length")
    later_system = [SAMPLE_ANSWER, {"role": "system", "content": "Samplenote"}, SAMPLE_QUESTION]
    try:
        shows_result = "Sampleresult" in with_tool.apply([SAMPLE_QUESTION, *one_call])
        tool_result_error = None if shows_result else "it leaves them out"
    except InputError as error:
        tool_result_error = str(error).partition("failed: ")[2]
    shows_calls = shows("Samplecity0", one_call)
    return TemplateTraits(
        tool_result_error=tool_result_error,
        shows_tools=shows("find_weather", []),
        shows_calls=shows_calls,
        takes_parallel_calls=not shows_calls or shows("Samplecity1", two_calls),
        takes_any_call_id=tool_result_error is not None or shows("Sampleresult", long_call_id),
        takes_later_system=shows("Samplenote", later_system),
    )


def _sample_tool_use(*ids: str) -> list[Message]:
    """Return a reply with those calls, their results, an answer and the next question."""
    results = [{"role": "tool", "content": "Sampleresult", "tool_call_id": call_id} for call_id in ids]
    return [sample_call(*ids), *results, SAMPLE_ANSWER, SAMPLE_QUESTION]
