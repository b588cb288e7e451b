"""Fits a suite to the models that are compared on it. `standard` becomes one suite for each kind of context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.conversations import Conversations
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.requests import ReplySettings
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.default_max_tokens import fitted_max_tokens
from attnprobe_harness.runs.tool_support import obstacle_to_calls

STANDARD_LENGTHS = [500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000, 128_000]
LEAST_WITH_TOOLS = 1000  # some templates take hundreds of tokens to offer them
ROOM = 64  # kept free in the shortest window, for a question that is longer than the others
# What a comparison has no use for.
PLAIN = {"controls": False, "reminder": False, "self_report": None}


@dataclass(frozen=True, slots=True)
class Parts:
    suites: dict[str, Suite]  # Each goes by the kind of its context.
    notes: list[str]
    longest: int  # It is the longest length or the latest turn that was asked for by number, or else 0.
    left_out: list[str]  # These rules on tool calls cannot be put to every model.


def parts_of(
    suite: Suite, standard: bool, lengths: Sequence[int | str] | None, targets: Sequence[Target]
) -> Parts:
    """Leave out the lengths and the rules that not every model can take, and split the rest by context."""
    notes = _unlike_settings(suite, targets)
    if suite.ordinary_questions is None and any(rule.is_kept_by_refusing for rule in suite.rules):
        suite = suite.model_copy(update={"ordinary_questions": True})
    left_out: list[str] = []
    if asked := lengths or (STANDARD_LENGTHS if standard else None):
        suite = suite.model_copy(
            update={"lengths": suite.overridden({"lengths": asked}).lengths, "turns": None}
        )
    extents = suite.lengths or (suite.turns if isinstance(suite.turns, tuple) else ())
    longest = max((extent for extent in extents if isinstance(extent, int)), default=0)
    if suite.lengths:
        shortest = min(targets, key=lambda target: _room(suite, target))
        room = _room(suite, shortest)
        wanted = sorted({_longest(suite, targets) if length == "max" else length for length in suite.lengths})
        fitting = tuple(length for length in wanted if length <= room)
        window = f"the window of {shortest.name}, which is {shortest.window:,} tokens"
        if not fitting:
            raise InputError(f"No length fits {window}. Give shorter ones with --lengths.")
        if len(fitting) < len(wanted):
            notes.append(f"The lengths end at {fitting[-1]:,} tokens, to fit {window}.")
        suite = suite.model_copy(update={"lengths": fitting})
    suite = suite.model_copy(update=PLAIN)
    if suite.name == "standard-v1" and not any(target.entry.max_tokens for target in targets):
        # Its cited scores judge each reply by the tokens that were generated.
        suite = suite.model_copy(update={"score_first": suite.max_tokens})
    obstacle = next(filter(None, (obstacle_to_calls(suite, target) for target in targets)), None)
    if standard and not obstacle and not _tool_lengths(suite):
        obstacle = f"they need a length of {LEAST_WITH_TOOLS:,} tokens or more."
    if obstacle and any(rule.check.reads_calls for rule in suite.rules):
        notes.append(f"The rules on tool calls are left out for every model, since {obstacle}")
        if not (rules := tuple(rule for rule in suite.rules if not rule.check.reads_calls)):
            raise InputError(notes[-1])
        left_out = [rule.id for rule in suite.rules if rule.check.reads_calls]
        suite = suite.model_copy(update={"rules": rules})
    if standard:
        parts = {name: part for name, part in _standard_parts(suite) if part.rules}
    else:
        parts = {"conversations" if suite.conversations else "filler": suite}
    return Parts(parts, notes, longest, left_out)


def _unlike_settings(suite: Suite, targets: Sequence[Target]) -> list[str]:
    return [
        f"{target.name} runs with the {key} of its own entry, in place of the suite's."
        for target in targets
        for key in ("max_tokens", "sampling")
        if getattr(ReplySettings.of(suite, target), key) != getattr(suite, key)
    ]


def _standard_parts(suite: Suite) -> Iterator[tuple[str, Suite]]:
    """Only the rules on tool calls are offered tools, since not every model takes them."""
    in_words, in_calls = (
        tuple(rule for rule in suite.rules if rule.check.reads_calls == calls) for calls in (False, True)
    )
    yield "prose", (prose := suite.model_copy(update={"rules": in_words, "tools": None}))
    chats = {"conversations": Conversations(builtin=True, calls=False), "moves": "none", "rules_apart": True}
    yield "conversations", prose.model_copy(update={**chats, "depths": Suite.model_fields["depths"].default})
    yield "tools", suite.model_copy(update={"rules": in_calls, "lengths": _tool_lengths(suite)})


def _tool_lengths(suite: Suite) -> tuple[int, ...]:
    return tuple(length for length in suite.lengths or () if length != "max" and length >= LEAST_WITH_TOOLS)


def _room(suite: Suite, target: Target) -> int:
    """A default `max_tokens` gives way to a length that is asked for."""
    least = suite.max_tokens if suite.sets_max_tokens else suite.least_max_tokens
    return target.window - (target.entry.max_tokens or least) - ROOM


def _longest(suite: Suite, targets: Sequence[Target]) -> int:
    """Return what the length `max` stands for: the shortest window, less an ordinary reply."""
    return min(one.window - (one.entry.max_tokens or fitted_max_tokens(suite, one)) for one in targets) - ROOM
