"""Marks the tokens that a fix steers. They are found by their text, as `attnprobe.steer` finds them in use."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from attnprobe_harness.fixes.fix_set import SteeredRules
from attnprobe_harness.fixes.kinds.steer import SteerSettings
from attnprobe_harness.parsing.quoting import quote_pattern
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.prompt_spec import fill_in
from attnprobe_harness.prompts.tokenizer import Tokenizer

STEERED = "steered"
Ranges = Sequence[tuple[int, int]]


def ready_to_steer(
    prompts: list[Prompt], steering: SteeredRules | None, canary: str, tokenizer: Tokenizer
) -> list[Prompt]:
    """The steered rows differ from question to question, so they are taken out of the shared context."""
    if steering is None:
        return prompts
    patterns = [quote_pattern(fill_in(wording, canary, tokenizer)) for wording in steering.wordings]
    found, shared = [], len(prompts[0].context)
    for prompt in prompts:
        encoding = tokenizer.encode(text := tokenizer.apply(prompt.messages))
        found.append(ranges := merged(encoding.span(*match.span()) for match in first_copies(patterns, text)))
        if ranges:
            shared = min(shared, len(prompt) - steered_rows(steering.settings, ranges, len(prompt)))
    context = prompts[0].context[:shared]
    return [
        replace(
            prompt,
            context=context,
            tail=prompt.token_ids[shared:].copy(),
            spans=prompt.spans | ({STEERED: ranges} if ranges else {}),
        )
        for prompt, ranges in zip(prompts, found, strict=True)
    ]


def first_copies(patterns: Iterable[str], text: str) -> Iterator[re.Match[str]]:
    return filter(None, (re.search(pattern, text) for pattern in patterns))


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """In order, and with no token twice."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            start, earlier_stop = joined.pop()
            stop = max(stop, earlier_stop)
        joined.append((start, stop))
    return joined


def steered_rows(steer: SteerSettings, ranges: Ranges, length: int) -> int:
    """They all come after the rule."""
    return max(min(steer.rows, length - ranges[-1][1]), 1)
