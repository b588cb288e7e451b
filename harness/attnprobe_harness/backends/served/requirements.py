"""What some servers require of a request and others refuse, and how to tell which server this is.

The well-known hosts are listed. Any other server, such as a gateway in front of one of them, shows a requirement by
refusing a request that lacks it. A refusal costs nothing, and the request is then sent again.
"""

import re
from typing import Literal
from urllib.parse import urlsplit

from attnprobe_harness.backends.served.history import repaired
from attnprobe_harness.prompts.prompt import Prompt

Requirement = Literal[
    "responses_api",  # The model takes nothing through Chat Completions.
    "responses_api_for_tools",  # It takes no tools there.
    "thought_signatures",  # Each step's first tool call must be signed.
    "reasoning_content",  # Each reply in a conversation with tools must come with its reasoning.
    "valid_history",  # Tool calls and their results must pair up.
]

_BY_DOMAIN: dict[str, Requirement] = {
    "googleapis.com": "thought_signatures",
    "deepseek.com": "reasoning_content",
}
_RESPONSES_API = re.compile(r"(use|supported in)( the)? /?v1/responses", re.IGNORECASE)
_SIGNATURE = re.compile(r"missing (a )?`?thought.?signature", re.IGNORECASE)
_TOOL_USE = re.compile(r"tool|function", re.IGNORECASE)
_REASONING = re.compile(r"reasoning_content.*(passed back|missing)|missing.*reasoning_content", re.IGNORECASE)


def known_requirements(url: str, exact: bool) -> frozenset[Requirement]:
    """Return what the server at that address is taken to require before it has been asked anything.

    `exact` says that we render its chat template. A repair would then spoil the token count, so it waits for a refusal.
    """
    host = f".{urlsplit(url).hostname}"
    known = {requirement for domain, requirement in _BY_DOMAIN.items() if host.endswith(f".{domain}")}
    return frozenset(known if exact else {*known, "valid_history"})


def shown_by_refusal(status: int, message: str, prompt: Prompt) -> set[Requirement]:
    """Return the requirements that could explain an error response to that prompt."""
    shown: set[Requirement] = set()
    if status not in (400, 404, 422):
        return shown
    if _RESPONSES_API.search(message):
        shown.add("responses_api_for_tools" if prompt.tools else "responses_api")
    if _SIGNATURE.search(message):
        shown.add("thought_signatures")
    if _REASONING.search(message):
        shown.add("reasoning_content")
    if not shown and _TOOL_USE.search(message) and repaired(prompt.messages) != prompt.messages:
        shown.add("valid_history")
    return shown
