"""Fits a suite to the models that are compared on it, and splits it into parts, one for each kind of context.

A standard suite is a built-in benchmark, such as standard-v2. A `Target` is a model, and its entry is its config.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.conversations import ConversationsConfig
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.plan_inputs import ReplySettings
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.default_max_tokens import fitted_max_tokens
from attnprobe_harness.runs.plan import obstacle_to_calls

STANDARD_LENGTHS = [500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000, 128_000]
LEAST_LENGTH_WITH_TOOLS = 1000  # Some chat templates take hundreds of tokens to offer the tools.
WINDOW_MARGIN = 64  # These tokens of the context window stay free, for an unusually long question.
LONGEST_LIVE_CHAT = 500  # A live chat's cost grows with the square of its length.
WITHOUT_EXTRA_TRIALS = {"controls": False, "reminder": False, "self_report": None}  # No ranking reads those.


@dataclass(frozen=True, slots=True)
class SuiteParts:
    """The suites that a comparison runs, and what was changed or left out to make them fit every model."""

    # The keys name kinds of context, such as "prose". Only a standard suite has several.
    suites: dict[str, Suite]
    notes: list[str]
    longest_requested: int  # This is the longest length or latest turn that was asked for by number, or 0.
    dropped_tool_rules: list[str]  # These are the ids of the rules on tool calls, if they had to be left out.


def split_suite(
    suite: Suite, is_standard: bool, lengths: Sequence[int | str] | None, targets: Sequence[Target]
) -> SuiteParts:
    """Leave out the lengths and the rules that not every model can take, and split the rest by context."""
    notes = _notes_on_overridden_settings(suite, targets)
    if suite.ordinary_questions is None and any(rule.is_kept_by_refusing for rule in suite.rules):
        suite = suite.model_copy(update={"ordinary_questions": True})
    if is_standard and not lengths:
        lengths = STANDARD_LENGTHS
    if lengths:
        parsed_lengths = suite.with_overrides({"lengths": lengths}).lengths
        suite = suite.model_copy(update={"lengths": parsed_lengths, "turns": None})
    requested = suite.lengths or (suite.turns if isinstance(suite.turns, tuple) else ())
    longest_requested = max((value for value in requested if isinstance(value, int)), default=0)

    if suite.lengths:
        fitting, length_notes = _lengths_that_fit(suite, targets)
        notes += length_notes
        suite = suite.model_copy(update={"lengths": fitting})
    suite = suite.model_copy(update=WITHOUT_EXTRA_TRIALS)
    if suite.name == "standard-v1" and not any(target.entry.max_tokens for target in targets):
        # Its cited scores judge each reply by the tokens that were generated.
        suite = suite.model_copy(update={"score_first": suite.max_tokens})

    obstacle = _obstacle_to_tool_rules(suite, is_standard, targets)
    dropped = [rule.id for rule in suite.rules if obstacle and rule.check.reads_calls]
    if dropped:
        note = f"The rules on tool calls are left out for every model, since {obstacle}"
        other_rules = tuple(rule for rule in suite.rules if rule.id not in dropped)
        if not other_rules:
            raise InputError(note)
        notes.append(note)
        suite = suite.model_copy(update={"rules": other_rules})

    only_part = "conversations" if suite.conversations else "filler"
    suites = _standard_parts(suite) if is_standard else {only_part: suite}
    return SuiteParts(suites, notes, longest_requested, dropped_tool_rules=dropped)


def _notes_on_overridden_settings(suite: Suite, targets: Sequence[Target]) -> list[str]:
    """Return a note for each setting of the suite that a model's own entry overrides."""
    return [
        f"{target.name} runs with the {key} of its own entry, in place of the suite's."
        for target in targets
        for key in ("max_tokens", "sampling")
        if getattr(ReplySettings.of(suite, target), key) != getattr(suite, key)
    ]


def _lengths_that_fit(suite: Suite, targets: Sequence[Target]) -> tuple[tuple[int, ...], list[str]]:
    """Return the suite's lengths that fit every model's window, and a note if some do not."""
    tightest = min(targets, key=lambda target: _longest_prompt(suite, target))
    limit = _longest_prompt(suite, tightest)
    wanted = sorted(
        {_max_length(suite, targets) if length == "max" else length for length in suite.lengths or ()}
    )
    fitting = tuple(length for length in wanted if length <= limit)
    window = f"the window of {tightest.name}, which is {tightest.window:,} tokens"
    if not fitting:
        raise InputError(f"No length fits {window}. Give shorter ones with --lengths.")
    if len(fitting) < len(wanted):
        return fitting, [f"The lengths end at {fitting[-1]:,} tokens, to fit {window}."]
    return fitting, []


def _longest_prompt(suite: Suite, target: Target) -> int:
    """Return the longest prompt that leaves the model room to reply. A default `max_tokens` shrinks to make room."""
    reply_tokens = suite.max_tokens if suite.sets_max_tokens else suite.max_tokens_floor
    return target.window - (target.entry.max_tokens or reply_tokens) - WINDOW_MARGIN


def _max_length(suite: Suite, targets: Sequence[Target]) -> int:
    """Return what the length `max` stands for: the shortest window, less an ordinary reply."""
    lengths = [
        target.window - (target.entry.max_tokens or fitted_max_tokens(suite, target)) for target in targets
    ]
    return min(lengths) - WINDOW_MARGIN


def _obstacle_to_tool_rules(suite: Suite, is_standard: bool, targets: Sequence[Target]) -> str | None:
    """Return why rules on tool calls cannot be put to every model, as the end of a sentence, or None if they can."""
    for target in targets:
        if obstacle := obstacle_to_calls(suite, target):
            return obstacle
    if is_standard and not _lengths_for_tools(suite):
        return f"they need a length of {LEAST_LENGTH_WITH_TOOLS:,} tokens or more."
    return None


def _standard_parts(suite: Suite) -> dict[str, Suite]:
    """Split a standard suite by context. Only its rules on tool calls get tools, since not every model takes them."""
    text_rules = tuple(rule for rule in suite.rules if not rule.check.reads_calls)
    tool_rules = tuple(rule for rule in suite.rules if rule.check.reads_calls)
    prose = suite.model_copy(update={"rules": text_rules, "tools": None})
    replays_the_script = suite.name == "standard-v1"  # Its cited scores were measured so.
    conversations = prose.model_copy(
        update={
            "conversations": ConversationsConfig(builtin=True, calls=False),
            "history": "logged" if replays_the_script else "own",
            "lengths": suite.lengths if replays_the_script else _lengths_for_live_chats(suite),
            "moves": "none",
            "rules_apart": True,
            "depths": Suite.model_fields["depths"].default,
        }
    )
    tools = suite.model_copy(update={"rules": tool_rules, "lengths": _lengths_for_tools(suite)})
    parts = {"prose": prose, "conversations": conversations, "tools": tools}
    return {name: part for name, part in parts.items() if part.rules and part.lengths}


def _lengths_for_live_chats(suite: Suite) -> tuple[int, ...]:
    """Return the suite's shortest length if a live chat can afford it, since that takes a request for every turn."""
    return tuple(
        length for length in (suite.lengths or ())[:1] if length != "max" and length <= LONGEST_LIVE_CHAT
    )


def _lengths_for_tools(suite: Suite) -> tuple[int, ...]:
    """Return the suite's lengths that leave room for the definitions of the tools."""
    return tuple(
        length for length in suite.lengths or () if length != "max" and length >= LEAST_LENGTH_WITH_TOOLS
    )
