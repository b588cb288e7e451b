"""Which part of its grid a plan lays out: all of it, the draws of `compare`, or the repeats that `fix` needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.trials.arms.core import Arm


@dataclass(frozen=True)
class GridSubset:
    drawn: Sequence[tuple[str, int | None]] | None = None  # by repeat: a rule's id, and a length
    only: Collection[tuple[str, int]] | None = None  # a rule's id and a repeat, at every length

    @property
    def are_all(self) -> bool:
        return self.drawn is None and self.only is None

    def repeats(self, rule: Rule, among: int) -> Sequence[int]:
        return range(among) if self.are_all else self._by_rule.get(rule.id, [])

    def has_arm(self, arm: Arm) -> bool:
        return self.only is None or arm.has_side_questions

    def has(self, rule: Rule, repeat: int, length: int | None = None) -> bool:
        """With no length, whether the repeat has the rule at all."""
        if self.drawn is None:
            return self.only is None or (rule.id, repeat) in self.only
        rule_id, own_length = self.drawn[repeat]
        return rule_id == rule.id and length in (None, own_length)

    @cached_property
    def _by_rule(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for repeat, (rule_id, _) in enumerate(self.drawn or ()):
            found.setdefault(rule_id, []).append(repeat)
        for rule_id, repeat in sorted(self.only or ()):
            found.setdefault(rule_id, []).append(repeat)
        return found


WHOLE_GRID = GridSubset()
