"""The inputs for planning a run, besides the suite and the model: generation settings, and which cases are wanted.

A suite's grid is all its lengths and depths, or turns. A repeat is one pass over the grid, with its own filler text
or conversation.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.config.models import require_scorable_start
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.live.slip import Slip
from attnprobe_harness.hashing import seed_from
from attnprobe_harness.trials.arms import Arm
from attnprobe_harness.trials.case import Case


@dataclass(frozen=True, slots=True)
class ReplySettings:
    """How one model generates its replies to one suite."""

    fingerprint: str  # This hashes all about the model that changes its replies.
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...]
    self_report_tokens: int  # This is `max_tokens` for a self-report, or 0 if the suite asks for none.
    user: Target | None = None  # This model plays the user in a live conversation, if one does.

    @classmethod
    def of(cls, suite: Suite, target: Target, user: Target | None = None) -> Self:
        """Return the suite's settings, overridden by those of the model's entry."""
        entry = target.entry
        sampling = suite.sampling.overridden_by(entry.sampling)
        require_scorable_start(suite.score_first, entry)
        # A model that needs more room to reason than the suite gives needs it for a self-report too.
        self_report_tokens = (
            max(suite.self_report.max_tokens, entry.max_tokens or 0) if suite.self_report else 0
        )
        return cls(
            fingerprint=target.fingerprint,
            max_tokens=entry.max_tokens or suite.max_tokens,
            sampling=sampling,
            stop=(*entry.stop, *target.tokenizer.stop),
            self_report_tokens=self_report_tokens,
            user=user,
        )

    @property
    def key(self) -> list[object]:
        """Return, for hashing, all that decides a trial's reply besides its prompt and its seed."""
        return [self.fingerprint, self.max_tokens, self.sampling.as_data(), self.stop]

    def seed(self, case: Case) -> int | None:
        """Return the seed that the case's reply is sampled with, or None for greedy decoding."""
        return None if self.sampling.greedy else seed_from("sample", case.context.seed_key(case))


@dataclass(frozen=True)
class GridSubset:
    """The part of a suite's grid that a plan lays out. With no field set, it is the whole grid."""

    # `compare` tests one rule at one length in each repeat. These are that rule's id and that length, by repeat.
    drawn: Sequence[tuple[str, int | None]] | None = None
    # `fix` needs only some repeats of some rules. These are pairs of a rule's id and a repeat, at every length.
    only: Collection[tuple[str, int]] | None = None
    # `explain` names the arms that it needs in conversations, in place of the suite's.
    arms: Sequence[Arm] = ()
    # The arm `slip` is planned only for these pairs of a rule's id and a repeat, each with its disobedient exchange.
    slips: Mapping[tuple[str, int], Slip] = field(default_factory=dict)

    @property
    def is_whole_grid(self) -> bool:
        return self.drawn is None and self.only is None

    def repeats(self, rule: Rule, suite_repeats: int) -> Sequence[int]:
        """Return those of the suite's repeats in which the rule is tested."""
        return range(suite_repeats) if self.is_whole_grid else self._repeats_by_rule.get(rule.id, [])

    def has_arm(self, arm: Arm) -> bool:
        """Return whether this variant of the prompt is planned. `fix` needs only the main long and short prompts."""
        return self.only is None or arm.has_side_questions  # Only those two arms have side questions.

    def has(self, rule: Rule, repeat: int, length: int | None = None) -> bool:
        """Return whether the repeat tests the rule at that length or, given no length, at any."""
        if self.drawn is None:
            return self.only is None or (rule.id, repeat) in self.only
        drawn_rule_id, drawn_length = self.drawn[repeat]
        return drawn_rule_id == rule.id and length in (None, drawn_length)

    @cached_property
    def _repeats_by_rule(self) -> dict[str, list[int]]:
        repeats: dict[str, list[int]] = defaultdict(list)
        for repeat, (rule_id, _) in enumerate(self.drawn or ()):
            repeats[rule_id].append(repeat)
        for rule_id, repeat in sorted(self.only or ()):
            repeats[rule_id].append(repeat)
        return repeats


WHOLE_GRID = GridSubset()
