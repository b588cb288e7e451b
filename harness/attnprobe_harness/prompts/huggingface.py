"""Hugging Face tokenizers and chat templates."""

import json
import re
from collections.abc import Sequence
from copy import copy
from datetime import date
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from attnprobe_harness.config.models import NO_TEMPLATE, ModelEntry
from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.hashing import digest, digest_bytes
from attnprobe_harness.logs.conversation import Message, Tool
from attnprobe_harness.parsing.base import read_text
from attnprobe_harness.prompts.locating import locate
from attnprobe_harness.prompts.template_traits import traits_of
from attnprobe_harness.prompts.tokenizer import FIXED_DAY, Encoding, Mark, RawCall, Rendered, Traits

ZERO_WIDTH_SPACE = "\u200b"

# For base models. The label also keeps a rule at depth 0 off the first token, which is an attention sink.
TRANSCRIPT = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"
TRANSCRIPT_STOP = ("\nUser:", "\nSystem:")


def load_tokenizer(entry: ModelEntry, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    name = entry.tokenizer or entry.model
    try:
        return AutoTokenizer.from_pretrained(
            name, revision=None if entry.tokenizer else revision, trust_remote_code=entry.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from None


class HuggingFaceTokenizer:
    exact = True
    tools: list[Tool] | None

    def __init__(self, tokenizer: Any, entry: ModelEntry) -> None:
        self.name: str = tokenizer.name_or_path or entry.model
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                f"The tokenizer of {self.name} gives no character offsets, which exact placement needs. "
                "Set tokenizer: to one that has a tokenizer.json."
            )
        self._tokenizer = tokenizer
        self._variables = entry.chat_template_kwargs
        self._template, self.stop = _choose_template(tokenizer, entry)
        self._look_alike = _control_token_pattern(tokenizer, self._template)
        self._entry, self._untooled, self.tools = entry, self, None
        # Some templates fail without a list of tools, even an empty one.
        self._no_tools: list[Tool] | None = None
        if not self._shows("user"):
            self._no_tools = []
        self.has_system_role = self._shows("system", "user")
        pipeline = digest_bytes(tokenizer.backend_tokenizer.to_str().encode())
        self.fingerprint = digest(pipeline, self._template, entry.chat_template_kwargs)
        # Unlike the pipeline's JSON, this is the same under every version of transformers.
        self.vocabulary = digest(tokenizer.get_vocab())

    def escape_special_tokens(self, text: str) -> str:
        # Changing the text, not how it is tokenized, keeps it text for a server that tokenizes it again.
        return self._look_alike.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)

    @property
    def traits(self) -> Traits:
        return self._untooled._traits

    @cached_property
    def _traits(self) -> Traits:
        return traits_of(self)

    def with_tools(self, tools: list[Tool] | None) -> "HuggingFaceTokenizer":
        agent = copy(self._untooled)
        agent.tools = tools or None
        if tools and (template := self._untooled._tool_use) is not None:
            agent._template, agent._look_alike = template
        return agent

    @cached_property
    def _tool_use(self) -> tuple[str, re.Pattern[str]] | None:
        """Some tokenizers have a second template, for prompts with tools."""
        templates = self._tokenizer.chat_template
        if self._entry.chat_template or not isinstance(templates, dict) or "tool_use" not in templates:
            return None
        return templates["tool_use"], _control_token_pattern(self._tokenizer, templates["tool_use"])

    def render(self, messages: Sequence[Message], marks: Sequence[Mark]) -> Rendered:
        return locate(self.apply, messages, marks)

    def as_written(self, messages: Sequence[Message], reply: Message) -> str | None:
        try:
            prompt, whole = self.apply(messages), self._applied([*messages, reply], FIXED_DAY, to_reply=False)
        except InputError:
            return None
        return whole[len(prompt) :].rstrip("\n") if whole.startswith(prompt) else None

    def parse_reply(self, text: str, ending: str) -> tuple[str, list[RawCall]] | None:
        if not getattr(self._tokenizer, "response_template", None):
            return None
        try:
            message = self._tokenizer.parse_response(text, prefix=ending, tools=self.tools)
            called = [call.get("function", call) for call in message.get("tool_calls") or ()]
        except Exception:  # its parsers share no base class, and what they cannot read is left to ours
            return None
        calls = [(call.get("name"), call.get("arguments")) for call in called]
        content = message.get("content") or ""
        reasoning = message.get("thinking") or message.get("reasoning_content") or message.get("reasoning")
        if not calls or _answer_comes_first(text, content, reasoning):
            return None
        return None if any(_mistyped(call, self.tools, text) for call in calls) else (content, calls)

    def decode(self, token: int) -> str:
        return str(self._tokenizer.decode([token], clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> Encoding:
        encoded = self._tokenizer(
            text,
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        ends = np.fromiter((end for _, end in encoded["offset_mapping"]), dtype=np.int64)
        return Encoding(np.array(encoded["input_ids"], dtype=np.int32), np.maximum.accumulate(ends))

    def _shows(self, *roles: str) -> bool:
        try:
            text = self.apply([{"role": role, "content": f"Sample{role}"} for role in roles])
        except InputError:
            return False
        return all(text.count(f"Sample{role}") == 1 for role in roles)

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        return self._applied(messages, day, to_reply=True)

    def _applied(self, messages: Sequence[Message], day: date, to_reply: bool) -> str:
        variables = {
            "tools": self._no_tools,
            **self._variables,
            **({"tools": self.tools} if self.tools else {}),
        }
        try:
            return self._tokenizer.apply_chat_template(
                [_with_parsed_arguments(message) for message in messages],
                chat_template=_clock_stopped_on(day) + self._template,
                tokenize=False,
                add_generation_prompt=to_reply,
                **variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template of {self.name} failed: {first_line(error)}") from None


def _answer_comes_first(text: str, content: str, reasoning: Any) -> bool:
    """Return whether a parser took text for reasoning after the answer had begun, as it does at a quoted tag."""
    if not isinstance(reasoning, str) or not reasoning.strip() or not content.strip():
        return False
    before_reasoning = text[: max(0, text.find(reasoning.strip()))]
    first_word = re.match(r"\w+|\S", content.strip())
    return first_word is not None and before_reasoning.lstrip().startswith(first_word[0])


def _mistyped(call: RawCall, tools: Sequence[Tool] | None, text: str) -> bool:
    """Return whether a parser made a number or the like of a bare XML value that the schema says is text."""
    name, arguments = call
    schemas = (tool["function"].get("parameters") for tool in tools or () if tool["function"]["name"] == name)
    properties = (next(schemas, None) or {}).get("properties") or {}
    return isinstance(arguments, dict) and any(
        not isinstance(value, str)
        and isinstance(schema := properties.get(key), dict)
        and schema.get("type") == "string"
        and re.search(rf"{re.escape(key)}[\"']?>", text)
        for key, value in arguments.items()
    )


@cache
def _clock_stopped_on(day: date) -> str:
    replacements = "".join(f" | replace('%{code}', '{day:%{code}}')" for code in "aAbBdHImMpSyY")
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}"


def _with_parsed_arguments(message: Message) -> Message:
    """Templates take a tool call's arguments as a dict, and servers parse OpenAI's JSON text for them."""
    calls = [
        {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def _choose_template(tokenizer: Any, entry: ModelEntry) -> tuple[str, tuple[str, ...]]:
    if entry.chat_template not in (None, NO_TEMPLATE):
        return read_text(Path(str(entry.chat_template))), ()
    if entry.chat_template is None and tokenizer.chat_template:
        return tokenizer.get_chat_template(), ()
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return ("{{ bos_token }}" if adds_bos else "") + TRANSCRIPT, TRANSCRIPT_STOP


def _control_token_pattern(tokenizer: Any, template: str) -> re.Pattern[str]:
    """Matches the first character of each special token, and of tags like <think> that the template uses."""
    controls = set(tokenizer.all_special_tokens)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special or (token.content[:1] in "<[" and token.content in template):
            controls.add(token.content)
    rests: dict[str, list[str]] = {}
    for control in sorted(controls):
        if len(control) > 1:
            rests.setdefault(control[0], []).append(re.escape(control[1:]))
    return re.compile("|".join(f"{re.escape(c)}(?={'|'.join(rest)})" for c, rest in rests.items()) or "(?!)")
