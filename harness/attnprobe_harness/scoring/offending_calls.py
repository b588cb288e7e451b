"""Finds the tool calls through which a reply has failed its rule's check, so that a report can point at them."""

from dataclasses import replace

from attnprobe_harness.checks.base import Answer, UnclearError
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.logs.conversation import is_one_of
from attnprobe_harness.scoring.checker import Checker


class OffendingCalls:
    """Follows one rule's check down to the parts that a reply fails. It never runs a user's own Python."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._checkers: dict[tuple[int, bool], Checker | None] = {}

    def __call__(self, failed: Answer) -> set[int]:
        """Return the indices of the calls at fault in an answer that is known to fail the check."""
        return self._at_fault(self._rule.check, failed, negated=False, is_known_to_fail=True)

    def _at_fault(self, part: Check, answer: Answer, *, negated: bool, is_known_to_fail: bool) -> set[int]:
        """Return the calls that fail one part of the check. `negated` says that it stands under a `not`."""
        if not (is_known_to_fail or self._fails(part, answer, negated)):
            return set()
        if part.negated:
            return self._at_fault(part.negated, answer, negated=not negated, is_known_to_fail=True)
        if inner_parts := part.all_of or part.any_of:
            one_would_do = bool(part.any_of) != negated  # Then every one of them has failed.
            return {
                index
                for inner in inner_parts
                for index in self._at_fault(inner, answer, negated=negated, is_known_to_fail=one_would_do)
            }
        calls = enumerate(answer.tool_calls)
        if part.calls and not negated:
            # The call that it asks for is lacking, so any call of that tool has the wrong arguments.
            names = part.calls.name
            return {i for i, call in calls if not names or is_one_of(call["name"], names)}
        if part.call_orders:  # The history is not at hand, so each call of its tools may be at fault.
            names = part.every_call.name if part.every_call else ()
            return {i for i, call in calls if not names or is_one_of(call["name"], names)}
        silence = replace(answer, text="", tool_calls=(), finished=True)
        if self._fails(part, silence, negated):  # This part asks for some text, which no call could give.
            return set()
        return {i for i, call in calls if self._fails(part, replace(silence, tool_calls=[call]), negated)}

    def _fails(self, part: Check, answer: Answer, negated: bool) -> bool:
        """Return whether the answer clearly fails a part, which is not known if it runs Python or reads history."""
        key = (id(part), negated)
        if key not in self._checkers:
            check = Check.model_construct(negated=part) if negated else part
            is_unknown = part.runs_code or part.call_orders
            self._checkers[key] = None if is_unknown else Checker(check, not self._rule.reads_calls)
        checker = self._checkers[key]
        try:
            return checker is not None and checker(answer) is False
        except (UnclearError, TimeoutError):
            return False
