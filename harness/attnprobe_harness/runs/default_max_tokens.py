"""Chooses `max_tokens` for a suite that sets none: that of a stored run, or what the model's window has room for."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.check import WHOLE_REPLY_TOKENS
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.filler import FillerContexts
from attnprobe_harness.contexts.requests import ReplySettings
from attnprobe_harness.contexts.slots import WHOLE_GRID, GridSubset
from attnprobe_harness.contexts.window import Window
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.store.shards import last_suite

WINDOW_SHARE = 8  # Where prompts may fill the window, a reply takes at most an eighth of it.
QUESTION_TOKENS = 64  # This is kept free after a conversation, for a question that is longer than the others.


def plan_with_default(
    suite: Suite, target: Target, slots: GridSubset, plan: Callable[[Suite], Plan], judged: bool
) -> Plan:
    """Plan the suite, with the default `max_tokens` lowered as far as the window requires."""
    tokens = fitted_max_tokens(suite, target, slots, judged)
    # Only planning a conversation shows how long its prompts are.
    while suite.conversations and _is_adjustable(suite, target) and tokens > suite.least_max_tokens:
        with suppress(InputError):
            return plan(with_max_tokens(suite, tokens))
        tokens = max(tokens // 2, suite.least_max_tokens)
    return plan(with_max_tokens(suite, tokens))


def fitted_max_tokens(
    suite: Suite, target: Target, slots: GridSubset = WHOLE_GRID, judged: bool = False
) -> int:
    """Return the suite's `max_tokens`. A default gives way to the lengths, down to `least_max_tokens`."""
    if not _is_adjustable(suite, target):
        return suite.max_tokens
    least, tokens = suite.least_max_tokens, max(suite.max_tokens, WHOLE_REPLY_TOKENS if judged else 0)
    if not suite.lengths or "max" in suite.lengths:
        tokens = min(tokens, target.window // WINDOW_SHARE)
    if tokens <= least:
        return least
    largest = _largest_length(with_max_tokens(suite, least), target, slots)
    spare = [largest - length for length in suite.lengths or () if length != "max" and length <= largest]
    if spare:
        tokens = min(tokens, least + min(spare) - (QUESTION_TOKENS if suite.conversations else 0))
    return max(tokens, least)


def stored_max_tokens(folder: Path) -> int | None:
    """Return the `max_tokens` that a run in the folder keeps, or None if the default applies."""
    stored = last_suite(folder)
    # A suite that drops `score_first` asks for whole replies.
    return None if stored is None or stored.score_first else stored.max_tokens


def with_max_tokens(suite: Suite, tokens: int) -> Suite:
    return suite.model_copy(update={"max_tokens": tokens})


def _is_adjustable(suite: Suite, target: Target) -> bool:
    return not (suite.sets_max_tokens or target.entry.max_tokens or target.entry.logged)


def _largest_length(suite: Suite, target: Target, slots: GridSubset) -> int:
    if suite.conversations:
        return target.window - suite.max_tokens
    settings = ReplySettings.of(suite, target)
    return Window(
        suite, target, FillerContexts(suite, target.tokenizer, settings.key), settings, slots
    ).largest
