"""Finds the tokens of the rules to which a suite's `steer` fix draws attention, by biasing attention logits.

They are found by their text, as `attnprobe.steer` finds them in production. The "steered rows" are the prompt's last
tokens, whose rows of the attention matrix are changed.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from attnprobe_harness.fixes.fix_set import SteeredRules
from attnprobe_harness.fixes.kinds.steer import SteerSettings
from attnprobe_harness.parsing.quoting import quote_pattern
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.prompt_spec import fill_in
from attnprobe_harness.prompts.tokenizer import Tokenizer

STEERED = "steered"  # This is the name of the span that holds the steered rules.


def with_steered_spans(
    prompts: list[Prompt], steering: SteeredRules | None, canary: str, tokenizer: Tokenizer
) -> list[Prompt]:
    """Return prompts that share a prefix, each with the steered rules' token ranges added as `spans[STEERED]`."""
    if steering is None:
        return prompts
    patterns = [quote_pattern(fill_in(wording, canary, tokenizer)) for wording in steering.wordings]
    ranges_by_prompt = [_token_ranges(patterns, prompt, tokenizer) for prompt in prompts]
    # The steered rows differ from question to question, so they are taken out of the shared context.
    context_tokens = len(prompts[0].context)
    for prompt, ranges in zip(prompts, ranges_by_prompt, strict=True):
        if ranges:
            first_steered_row = len(prompt) - steered_rows(steering.settings, ranges, len(prompt))
            context_tokens = min(context_tokens, first_steered_row)
    context = prompts[0].context[:context_tokens]
    return [
        replace(
            prompt,
            context=context,
            tail=prompt.token_ids[context_tokens:].copy(),
            spans=prompt.spans | ({STEERED: ranges} if ranges else {}),
        )
        for prompt, ranges in zip(prompts, ranges_by_prompt, strict=True)
    ]


def first_matches(patterns: Iterable[str], text: str) -> Iterator[re.Match[str]]:
    """Yield the first match of each pattern that the text holds."""
    return filter(None, (re.search(pattern, text) for pattern in patterns))


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the ranges in order, with those that overlap or touch joined into one."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            previous_start, previous_stop = joined[-1]
            joined[-1] = (previous_start, max(stop, previous_stop))
        else:
            joined.append((start, stop))
    return joined


def steered_rows(steer: SteerSettings, ranges: Sequence[tuple[int, int]], length: int) -> int:
    """Return how many of a prompt's last tokens are steered: those after the rules' `ranges`, up to `steer.rows`."""
    tokens_after_rules = length - ranges[-1][1]
    return max(min(steer.rows, tokens_after_rules), 1)


def _token_ranges(patterns: Iterable[str], prompt: Prompt, tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Return the ranges of the tokens that hold the first match of each pattern in the prompt."""
    text = tokenizer.apply(prompt.messages)
    encoding = tokenizer.encode(text)
    return merge_ranges(encoding.span(*match.span()) for match in first_matches(patterns, text))
