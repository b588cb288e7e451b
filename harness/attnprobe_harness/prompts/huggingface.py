"""Hugging Face tokenizers and chat templates."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.hashing import digest, digest_bytes
from attnprobe_harness.prompts.tokenizer import FIXED_DAY, Encoding, Message, Rendered
from attnprobe_harness.schema.base import read_text
from attnprobe_harness.spec.models import NO_TEMPLATE, ModelEntry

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
        self._frames: dict[tuple[tuple[str, bool], ...], list[str]] = {}
        try:
            self._frame([{"role": role, "content": "text"} for role in ("system", "user")])
            self.has_system_role = True
        except InputError:
            self.has_system_role = False
        pipeline = digest_bytes(tokenizer.backend_tokenizer.to_str().encode())
        self.fingerprint = digest(pipeline, self._template, entry.chat_template_kwargs)
        # Unlike the pipeline's JSON, this is the same under every version of transformers.
        self.vocabulary = digest(tokenizer.get_vocab())

    def defuse(self, text: str) -> str:
        # Changing the text, not how it is tokenized, keeps it text for a server that tokenizes it again.
        return self._look_alike.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)

    def render(self, messages: Sequence[Message]) -> Rendered:
        literals = iter(self._frame(messages))
        pieces, starts = [next(literals)], []
        for message in messages:
            starts.append(sum(map(len, pieces)))
            if message["content"]:
                pieces += [message["content"], next(literals)]
        text = "".join(pieces)
        if text != self.apply(messages):
            raise InputError(
                f"The chat template of {self.name} rewrites the text of a message, so depths cannot be exact. "
                "Move switches such as /no_think to chat_template_kwargs, use another role, or set "
                "chat_template: to a file."
            )
        return Rendered(text, starts)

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

    def _frame(self, messages: Sequence[Message]) -> list[str]:
        """What the template writes before, between and after the contents of messages like these."""
        shape = tuple((message["role"], bool(message["content"])) for message in messages)
        if shape not in self._frames:
            marked = [
                {**message, "content": message["content"] and f"attnprobe{index}content"}
                for index, message in enumerate(messages)
            ]
            text, pattern = self.apply(marked), r"attnprobe\d+content"
            if re.findall(pattern, text) != [message["content"] for message in marked if message["content"]]:
                raise InputError(
                    f"The chat template of {self.name} drops, repeats or reorders the messages "
                    f"{', '.join(role for role, _ in shape)}. Use another role, or set chat_template: to a "
                    "file that keeps them."
                )
            self._frames[shape] = re.split(pattern, text)
        return self._frames[shape]

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [_with_parsed_arguments(message) for message in messages],
                chat_template=_clock_stopped_on(day) + self._template,
                tokenize=False,
                add_generation_prompt=True,
                **self._variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template of {self.name} failed: {first_line(error)}") from None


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
