"""Makes a suite's fixes: what becomes of the system prompt, what is said again, and what is steered."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attnprobe_harness.errors import InputError
from attnprobe_harness.spec.fixes import Fix, Steer
from attnprobe_harness.spec.suite import Rule

_LIST_MARKER = re.compile(r"(?m)^[ \t]*(?:[-*•]|\d+[.)])?[ \t]*\Z")


@dataclass(frozen=True, slots=True)
class Arranged:
    """A system prompt, with the rules that were moved out of it."""

    first: list[str]
    body: str
    last: list[str]

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [*self.first, self.body.strip(), *self.last]))


@dataclass(frozen=True, slots=True)
class Steering:
    settings: Steer
    wordings: tuple[str, ...]


class Mends:
    """Each method takes the `rules` that one prompt holds, since a fix acts only where its rule is."""

    def __init__(self, fixes: Sequence[Fix]) -> None:
        self.system_prompt = next((fix.system_prompt for fix in fixes if fix.system_prompt), None)
        self._by_rule = {fix.rule: fix for fix in fixes if fix.rule}

    def worded(self, rule: Rule) -> Rule:
        fix = self._by_rule.get(rule.id)
        return rule.model_copy(update={"text": fix.wording, "quote": None}) if fix and fix.wording else rule

    def place(self, rule: Rule) -> str | None:
        return fix.place if (fix := self._by_rule.get(rule.id)) else None

    def arranged(self, text: str, rules: Sequence[Rule]) -> Arranged:
        first, last = [], []
        for rule, fix in self._fixed(rules):
            for match in reversed(rule.found_in(text)):
                if fix.place:
                    text = without_policy(text, *match.span())
                elif fix.wording:
                    text = text[: match.start()] + fix.wording + text[match.end() :]
            first += [self.worded(rule).wording] * (fix.place in ("first", "both"))
            last += [self.worded(rule).wording] * (fix.place in ("last", "both"))
        return Arranged(first, text, last)

    def reminders(self, rules: Sequence[Rule], tokens: int, turn: int = 1) -> list[str]:
        due = (rule for rule, fix in self._fixed(rules) if fix.remind and fix.remind.is_due(tokens, turn))
        return [self.worded(rule).wording for rule in due]

    @property
    def counts_tokens(self) -> bool:
        return any(fix.remind and fix.remind.past_tokens for fix in self._by_rule.values())

    def steering(self, rules: Sequence[Rule]) -> Steering | None:
        steered = [(rule, fix.steer) for rule, fix in self._fixed(rules) if fix.steer]
        if len({settings for _, settings in steered}) > 1:
            names = " and ".join(rule.id for rule, _ in steered)
            raise InputError(f"{names} stand in one prompt, so they can only be steered in the same way.")
        wordings = tuple(self.worded(rule).wording for rule, _ in steered)
        return Steering(steered[0][1], wordings) if steered else None

    def _fixed(self, rules: Sequence[Rule]) -> Iterator[tuple[Rule, Fix]]:
        """In the order of the fixes, so that the prompt is the same whichever rule is scored on it."""
        held = {rule.id: rule for rule in rules}
        return ((held[name], fix) for name, fix in self._by_rule.items() if name in held)


def without_policy(text: str, start: int, stop: int) -> str:
    """A policy that had a line to itself takes the line, and its bullet, with it."""
    before, after = text[:start], text[stop:]
    line, _, rest = after.partition("\n")
    if not line.strip(" \t.") and (marker := _LIST_MARKER.search(before)):
        return before[: marker.start()] + rest
    return before + after.lstrip(" ")
