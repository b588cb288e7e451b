"""Decides from a server's token count whether it read the whole prompt."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from threading import Lock
from typing import Any

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.tokenizer import Tokenizer

# A stand-in tokenizer may count this much more than the provider's own with nothing cut.
STAND_IN_SHARE = 0.8
TEMPLATE_SLACK = 32  # the most tokens by which a server's template may be shorter than ours
# A cut this small at either end of a prompt takes only the template's own tokens.
HARMLESS_SHORTFALL = 2
PLACEHOLDER = "Hi"

ServerCount = Callable[[Request], int | None]


class PromptCount:
    """A count slightly under ours may mean a shorter chat template, or a lost rule. One short request tells which."""

    def __init__(self, tokenizer: Tokenizer, stand_in: bool) -> None:
        """`stand_in` says that the server counts with another tokenizer than `tokenizer`."""
        self._tokenizer, self._stand_in = tokenizer, stand_in
        self._template_shortfalls: dict[str, int] = {}
        self._lock = Lock()

    def is_shortened(self, request: Request, counted: int, server_count: ServerCount) -> bool:
        ours = len(request.prompt)
        if self._stand_in:
            return counted < ours * STAND_IN_SHARE - TEMPLATE_SLACK
        shortfall = ours - counted
        if shortfall <= HARMLESS_SHORTFALL:
            return False
        if shortfall > TEMPLATE_SLACK or not self._tokenizer.exact:
            return True
        return shortfall > self._template_shortfall(request, server_count) + HARMLESS_SHORTFALL

    def _template_shortfall(self, request: Request, server_count: ServerCount) -> int:
        """Return the server's shortfall on the same messages with one word in each, which no window would cut."""
        tools = request.prompt.tools
        messages = [
            {**message, "content": PLACEHOLDER} if message["content"] else message
            for message in request.prompt.messages
        ]
        key = digest(messages, tools)
        with self._lock:
            if key not in self._template_shortfalls:
                tokenizer = self._tokenizer.with_tools(tools)
                ids = tokenizer.encode(tokenizer.apply(messages)).ids
                prompt = replace(Prompt(messages, ids[:-1], ids[-1:], None, {}, ""), tools=tools)
                counted = server_count(replace(request, prompt=prompt, max_tokens=1, has_shared_prefix=False))
                if counted is None:
                    return 0
                self._template_shortfalls[key] = max(len(ids) - counted, 0)
            return self._template_shortfalls[key]


def refuse_truncation(name: str, params: Mapping[str, Any]) -> None:
    """Refuse the request parameters that ask a server to shorten a long prompt."""
    asked = {
        "truncate_prompt_tokens": params.get("truncate_prompt_tokens") is not None,
        "truncation": params.get("truncation") == "auto",
        "transforms": "middle-out" in str(params.get("transforms")),
    }
    if parameter := next((key for key, is_set in asked.items() if is_set), None):
        raise InputError(
            f"{parameter} in the params of {name} lets the server shorten a prompt, so the model would not be "
            "tested at the lengths that are reported. Remove it."
        )
