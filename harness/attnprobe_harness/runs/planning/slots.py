"""Which part of its grid a plan lays out: all of it, or one rule at one length in each repeat."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from attnprobe_harness.spec.suite import Rule


@dataclass(frozen=True)
class Slots:
    drawn: Sequence[tuple[str, int | None]] | None = None  # by repeat: a rule's id, and a length

    def repeats(self, rule: Rule, among: int) -> Sequence[int]:
        return range(among) if self.drawn is None else self._by_rule.get(rule.id, [])

    def has(self, rule: Rule, repeat: int, length: int | None = None) -> bool:
        """With no length, whether the repeat has the rule at all."""
        if self.drawn is None:
            return True
        rule_id, own_length = self.drawn[repeat]
        return rule_id == rule.id and length in (None, own_length)

    @cached_property
    def _by_rule(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for repeat, (rule_id, _) in enumerate(self.drawn or ()):
            found.setdefault(rule_id, []).append(repeat)
        return found


WHOLE_GRID = Slots()
