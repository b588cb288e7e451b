"""Chooses `max_tokens` for a suite that sets none: that of a stored run, or what the model's window has room for."""

from collections.abc import Callable
from contextlib import suppress

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.check import WHOLE_REPLY_TOKENS
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts import choose_source
from attnprobe_harness.contexts.plan_inputs import WHOLE_GRID, GridSubset, ReplySettings
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.plan import Plan

WINDOW_DIVISOR = 8  # Where prompts may fill the window, a reply takes at most an eighth of it.


def plan_with_default(
    suite: Suite, target: Target, subset: GridSubset, make_plan: Callable[[Suite], Plan], judged: bool
) -> Plan:
    """Plan the suite with `make_plan`, after lowering a default `max_tokens` as the window requires."""
    tokens = fitted_max_tokens(suite, target, subset, judged)
    if _uses_default(suite, target) and not choose_source(suite, target).knows_lengths_in_advance:
        # Only planning shows how long the prompts are, so the default is halved until they all fit.
        while tokens > suite.max_tokens_floor:
            with suppress(InputError):
                return make_plan(with_max_tokens(suite, tokens))
            tokens = max(tokens // 2, suite.max_tokens_floor)
    return make_plan(with_max_tokens(suite, tokens))


def fitted_max_tokens(
    suite: Suite, target: Target, subset: GridSubset = WHOLE_GRID, judged: bool = False
) -> int:
    """Return the suite's `max_tokens`. A default is lowered until the lengths fit, down to `max_tokens_floor`.

    `judged` says that a judge will read the replies, which must then be whole.
    """
    if not _uses_default(suite, target):
        return suite.max_tokens
    least = suite.max_tokens_floor
    tokens = max(suite.max_tokens, WHOLE_REPLY_TOKENS) if judged else suite.max_tokens
    if not suite.lengths or "max" in suite.lengths:
        tokens = min(tokens, target.window // WINDOW_DIVISOR)
    if tokens <= least:
        return least
    spare = _spare_reply_tokens(with_max_tokens(suite, least), target, subset)
    if spare is not None:
        tokens = min(tokens, least + spare)
    return max(tokens, least)


def with_max_tokens(suite: Suite, tokens: int) -> Suite:
    """Return a copy of the suite with that `max_tokens`."""
    return suite.model_copy(update={"max_tokens": tokens})


def _uses_default(suite: Suite, target: Target) -> bool:
    """Return whether replies are generated, and neither the suite nor the model's entry sets their length."""
    return not (suite.sets_max_tokens or target.entry.max_tokens or target.entry.logged)


def _spare_reply_tokens(suite: Suite, target: Target, subset: GridSubset) -> int | None:
    """Return how far `max_tokens` could rise before a prompt length stops fitting, or None if none fits."""
    source_class = choose_source(suite, target)
    return source_class(suite, target, ReplySettings.of(suite, target), subset).spare_reply_tokens()
