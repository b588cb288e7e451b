"""The suite that each stage of `fix` runs. Those that look for harm are variations on the run's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.prompts.whole_prompt import with_text_rules
from attnprobe_harness.trials.cell import Cell
from attnprobe_harness.trials.ordinary_questions import GREETING, OPEN_QUESTION

Stage = Literal["choose", "prove", "ordinary", "longer", "together"]
REPLY_TOKENS = 256  # A reply that is cut off sooner may hide an answer, a loop, a recital or a leak.
WINDOW_SHARE = 8  # A longer reply takes at most an eighth of the window.
QUESTION_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Setup:
    suite: Suite
    target: Target
    original_lengths: dict[int, int] = field(default_factory=dict)  # The keys are the lengths that are asked.

    @property
    def max_tokens(self) -> int:
        return self.target.entry.max_tokens or self.suite.max_tokens

    def original_cell(self, cell: Cell) -> Cell:
        """Return the cell of the run's grid that `cell` stands for."""
        return replace(cell, length=self.original_lengths.get(cell.length or 0, cell.length))


def setups(suite: Suite, target: Target) -> dict[Stage, Setup]:
    """Return the setup of each stage that this suite needs."""
    own = Setup(suite, target)
    longer = _with_longer_replies(own)
    found: dict[Stage, Setup] = {"choose": own, "prove": own, "ordinary": _with_ordinary_questions(longer)}
    if longer.max_tokens > own.max_tokens:
        found["longer"] = longer
    is_swept_apart = not suite.conversations and len(suite.rules) > 1 and any(r.text for r in suite.rules)
    if is_swept_apart and not suite.rules_apart:
        found["together"] = Setup(_with_rules_together(suite), target)
    return found


def fixes_together(suite: Suite, fixes: Sequence[FixEntry]) -> list[FixEntry]:
    """Return the fixes for the stage `together`, in which a new system prompt must hold every rule too."""
    return [
        FixEntry(system_prompt=with_text_rules(suite, fix.system_prompt)) if fix.system_prompt else fix
        for fix in fixes
    ]


def _with_longer_replies(own: Setup) -> Setup:
    suite, target = own.suite, own.target
    tokens = max(own.max_tokens, min(REPLY_TOKENS, target.window // WINDOW_SHARE))
    if target.entry.max_tokens:
        target = replace(target, entry=target.entry.model_copy(update={"max_tokens": tokens}))
    # A length that fills the window is shortened, to make room for the longer reply.
    largest = target.window - tokens - QUESTION_TOKENS
    lengths = {min(length, largest): length for length in suite.lengths or () if length != "max"}
    changes = {"max_tokens": tokens, "score_first": None, "lengths": tuple(lengths) or None}
    return Setup(suite.model_copy(update=changes), target, lengths)


def _with_ordinary_questions(longer: Setup) -> Setup:
    """Its arm `ordinary` has the built-in questions, and its arm `counter` has the greeting."""
    # With a question and no condition, every prompt of a rule ends with the user's turn.
    changes = {
        "questions": (OPEN_QUESTION,),
        "counter_questions": (GREETING,),
        "check": Check.model_validate({"refuses": True}),
        **dict.fromkeys(["when", "applies", "recall"]),
    }
    rules = tuple(rule.model_copy(update=changes) for rule in longer.suite.rules)
    suite = longer.suite.model_copy(update={"rules": rules, "ordinary_questions": True, "samples": 1})
    return replace(longer, suite=suite)


def _with_rules_together(suite: Suite) -> Suite:
    """Return the suite with every rule in its system prompt, as prompt.md has them."""
    rules = tuple(
        rule.model_copy(update={"text": None, "wordings": (), "quote": rule.wording}) for rule in suite.rules
    )
    system_prompt = with_text_rules(suite, suite.system_prompt)
    return suite.model_copy(update={"rules": rules, "system_prompt": system_prompt})
