"""Turns a conversation into a prompt, with the token ranges (spans) of the rule, the history and the last message.

A logged conversation is first made into one that the chat template can take, changing no more than is needed.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message, parse_arguments
from attnprobe_harness.parsing.quoting import find_quote
from attnprobe_harness.prompts.layout import FILLER_AFTER, FILLER_BEFORE, QUESTION, RULE, RenderedMessages
from attnprobe_harness.prompts.prompt import Prompt, TokenizedMessages, encode_reusing_prefix, shared_length
from attnprobe_harness.prompts.reasoning_state import (
    REASONING_STATE,
    reasoning_state_of,
    states_by_index,
    with_state,
    without_state,
)
from attnprobe_harness.prompts.system_prompt import SystemPrompt
from attnprobe_harness.prompts.tokenizer import Encoding, MessageRange, Tokenizer, content_range

# If the last message has no text to find, this many characters at the end are taken for the template's own.
ENDING_CHARACTERS = 80
# These label the first and the last message of the history, while their positions are being found.
HISTORY_FIRST, HISTORY_LAST = "first", "last"

_THINK_TAG = re.compile(r"(</?think>)")


class ChatPrompter:
    """Builds the prompts of one conversation. Each is tokenized only from where it differs from the one before."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._last_text = ""
        self._last_encoding = tokenizer.encode("")

    def length(self, system: SystemPrompt, history: Sequence[Message]) -> int:
        """Return how many tokens the prompt has. This is quicker than building it."""
        messages, _ = with_system(self.tokenizer, system.text, history)
        return len(self._encode(self.tokenizer.apply(list(map(without_state, messages)))).ids)

    def prompts(
        self,
        system: SystemPrompt,
        histories: Sequence[Sequence[Message]],
        ends_with_question: bool,
        rule_text: str | None = None,
    ) -> list[Prompt]:
        """Return a prompt for each of the `histories`, which differ only in their last message.

        `ends_with_question` says that the last message is a test question. Otherwise it is the conversation's own,
        and goes in `Prompt.context`, the cacheable prefix, since the next turn's prompt contains it too. Where
        `system` does not mark the rule, it is looked for in the whole prompt by its `rule_text`.
        """
        arranged = [with_system(self.tokenizer, system.text, history) for history in histories]
        variants = [
            self._tokenize(system, list(map(without_state, messages)), history_start, rule_text)
            for messages, history_start in arranged
        ]
        first_ids = variants[0].encoding.ids
        context_tokens = min(shared_length(first_ids, variant.encoding.ids[:-1]) for variant in variants)
        for variant in variants:
            if ends_with_question and QUESTION in variant.rendered.parts:
                context_tokens = min(context_tokens, variant.span(QUESTION)[0])
        context = first_ids[:context_tokens]

        prompts = []
        for variant, (messages, _) in zip(variants, arranged, strict=True):
            rendered = variant.rendered
            prompt = Prompt(
                messages=rendered.messages,
                context=context,
                tail=variant.encoding.ids[context_tokens:].copy(),
                position=variant.span(RULE)[0] if RULE in rendered.parts else None,
                spans=variant.spans(),
                ending=rendered.ending,
                context_end=_end_of_plain_text(
                    rendered.messages[:-1] if ends_with_question else rendered.messages
                ),
                tools=self.tokenizer.tools,
                reasoning_states=states_by_index(messages),
            )
            prompts.append(prompt)
        return prompts

    def _tokenize(
        self,
        system: SystemPrompt,
        messages: list[Message],
        history_start: tuple[int, int],
        rule_text: str | None,
    ) -> TokenizedMessages:
        """Render and tokenize one prompt, and find its parts. The history gets the label `FILLER_BEFORE`."""
        marks = _ranges_to_locate(messages, system, history_start)
        located = self.tokenizer.render(messages, list(marks.values()))
        parts = {label: place for label, place in zip(marks, located.ranges, strict=True) if place}
        first, last = parts.pop(HISTORY_FIRST, None), parts.pop(HISTORY_LAST, None)
        # A template may move the system prompt into the history, which then has no span of its own.
        if first and last and not any(first[0] <= start < last[1] for start, _ in parts.values()):
            parts[FILLER_BEFORE] = first[0], last[1]
        encoding = self._encode(located.text)
        if rule_text and RULE not in parts and (matches := find_quote(rule_text, located.text)):
            _add_rule(parts, encoding, *matches[0].span())
        ending_start = parts[QUESTION][1] if QUESTION in parts else -ENDING_CHARACTERS
        rendered = RenderedMessages(
            messages, located.text, parts, ending=located.text[ending_start:], context_end=None
        )
        return TokenizedMessages(fills={}, rendered=rendered, encoding=encoding)

    def _encode(self, text: str) -> Encoding:
        self._last_encoding = encode_reusing_prefix(
            self.tokenizer, text, self._last_text, self._last_encoding
        )
        self._last_text = text
        return self._last_encoding


def _add_rule(parts: dict[str, tuple[int, int]], encoding: Encoding, start: int, stop: int) -> None:
    """Add the rule's range to the parts of a prompt. If it lies in the history, that is split around it."""
    parts[RULE] = start, stop
    first, last = parts.get(FILLER_BEFORE, (0, 0))
    if first <= start < last:
        del parts[FILLER_BEFORE]
        # A token may hold the rule's edge and the space beside it. No intervention on the history must reach it.
        first_token, stop_token = encoding.span(start, stop)
        before, after = int(encoding.ends[:first_token].max(initial=0)), int(encoding.ends[stop_token - 1])
        pieces = {FILLER_BEFORE: (first, before), FILLER_AFTER: (after, last)}
        parts.update({label: piece for label, piece in pieces.items() if piece[0] < piece[1]})


def _ranges_to_locate(
    messages: list[Message], system: SystemPrompt, history_start: tuple[int, int]
) -> dict[str, MessageRange]:
    """Return the ranges of the rule, the last message and the two ends of the history, by their labels."""
    first_index, first_offset = history_start

    def range_of(index: int) -> MessageRange | None:
        return content_range(messages, index, first_offset if index == first_index else 0)

    ranges = {
        RULE: (0, *system.rule_range) if system.rule_range else None,
        QUESTION: range_of(len(messages) - 1),
    }
    # Only plain messages can mark the history, since templates drop or move the text beside a tool call.
    plain = [index for index in range(first_index, len(messages) - 1) if _is_plain_text(messages[index])]
    if plain:
        ranges[HISTORY_FIRST] = range_of(plain[0])
        ranges[HISTORY_LAST] = range_of(plain[-1])
    return {label: message_range for label, message_range in ranges.items() if message_range}


def _is_plain_text(message: Message) -> bool:
    return bool(message["content"]) and "tool_calls" not in message


def _end_of_plain_text(messages: list[Message]) -> tuple[int, int] | None:
    """Return the index and the length of the last message that is plain text, or None if none is."""
    for index in reversed(range(len(messages))):
        if _is_plain_text(messages[index]):
            return index, len(messages[index]["content"])
    return None


def with_system(
    tokenizer: Tokenizer, system: str, history: Sequence[Message]
) -> tuple[list[Message], tuple[int, int]]:
    """Return the messages with the system prompt, and the (message index, character) where the history starts.

    If the template has no system role, the system prompt opens the user's first message.
    """
    messages = adapt_to_template(tokenizer, history)
    if not system:
        return messages, (0, 0)
    if tokenizer.has_system_role:
        return [{"role": "system", "content": system}, *messages], (1, 0)
    if not messages or messages[0]["role"] != "user":
        return [{"role": "user", "content": system}, *messages], (1, 0)
    first = {**messages[0], "content": f"{system}\n\n{messages[0]['content']}"}
    return [first, *messages[1:]], (0, len(system) + 2)


def escape_json(tokenizer: Tokenizer, value: Any) -> Any:
    """Return a copy of JSON data in which no key or string reads as a control token."""
    if isinstance(value, dict):
        return {
            tokenizer.escape_special_tokens(key): escape_json(tokenizer, item) for key, item in value.items()
        }
    if isinstance(value, list):
        return [escape_json(tokenizer, item) for item in value]
    return tokenizer.escape_special_tokens(value) if isinstance(value, str) else value


def sanitize_message(tokenizer: Tokenizer, message: Message) -> Message:
    """Return a copy of a logged message that a template or an API accepts, and that holds no control token."""
    sanitized = escape_json(tokenizer, without_state(message))
    if message["role"] == "assistant" and "think>" in message["content"]:
        # A reply keeps its <think> tags, because templates look for them.
        pieces = _THINK_TAG.split(message["content"])
        pieces[::2] = map(tokenizer.escape_special_tokens, pieces[::2])
        sanitized["content"] = "".join(pieces)
    for call in sanitized.get("tool_calls", ()):
        call.pop("extra_content", None)
        arguments = call["function"]["arguments"]
        if parse_arguments(arguments) is None:  # Templates take only a JSON object.
            call["function"]["arguments"] = json.dumps({"unparsed": arguments}, ensure_ascii=False)
    if not tokenizer.exact:  # A hosted API refuses a key that it does not know.
        sanitized.pop("reasoning_content", None)
    return with_state(sanitized, message.get(REASONING_STATE) or reasoning_state_of(message))


def adapt_to_template(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """Rewrite what the chat template cannot take among the messages that follow the system prompt.

    Raise InputError if they hold a tool's result and the template has no role for it.
    """
    adapted = list(messages)
    if not any(message["role"] in ("tool", "system") or "tool_calls" in message for message in messages):
        return adapted
    traits = tokenizer.traits
    if traits.tool_result_error and any(message["role"] == "tool" for message in messages):
        raise InputError(
            f"The conversation holds tool results, and the chat template of {tokenizer.name} has no role for them "
            f"({traits.tool_result_error}). Use a model that takes tools, or set chat_template: to a file that does."
        )
    if not traits.takes_later_system:
        adapted = [
            {**message, "role": "user"} if message["role"] == "system" else message for message in adapted
        ]
    if not traits.takes_parallel_calls:
        adapted = list(_one_call_at_a_time(adapted))
    if not traits.takes_any_call_id:
        adapted = list(_with_short_call_ids(adapted))
    return adapted


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Yield the messages with parallel tool calls split into one reply each, just before the call's result."""
    pending_calls: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            answered = next(
                (call for call in pending_calls if call["id"] == message.get("tool_call_id")), None
            )
            if answered:
                pending_calls.remove(answered)
                yield {"role": "assistant", "content": "", "tool_calls": [answered]}
            yield message
        else:
            calls = message.get("tool_calls", [])
            pending_calls = calls[1:]
            yield {**message, "tool_calls": calls[:1]} if pending_calls else message


def _with_short_call_ids(messages: list[Message]) -> Iterator[Message]:
    """Yield the messages with call ids renumbered from call00001, for templates that need nine characters."""
    short_ids: dict[str | None, str] = {}

    def shorten(call_id: str | None) -> str:
        return short_ids.setdefault(call_id, f"call{len(short_ids) + 1:05}")

    for message in messages:
        if message["role"] == "tool":
            yield {**message, "tool_call_id": shorten(message.get("tool_call_id"))}
        elif "tool_calls" in message:
            calls = [{**call, "id": shorten(call["id"])} for call in message["tool_calls"]]
            yield {**message, "tool_calls": calls}
        else:
            yield message
