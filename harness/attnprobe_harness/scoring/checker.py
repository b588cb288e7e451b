"""Applies a check to an answer. None means that a judge gave no verdict, or that it lies in what was cut off."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product

from attnprobe_harness.checks.kind import Answer, UnclearError, strings_in
from attnprobe_harness.checks.plain_text import without_markdown
from attnprobe_harness.checks.text import with_arguments
from attnprobe_harness.config.check import Calls, Check
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Call, Message, same_tool

SEPARATORS = list(product((", ", ","), (": ", ":", " : ")))  # These are the ways in which people space JSON.


class Checker:
    """Loads the check's Python functions at once, so that a broken one is found before any model runs."""

    def __init__(self, check: Check, patterns_read_arguments: bool = False) -> None:
        """With `patterns_read_arguments`, a regex under `not` is also tried on each value that a call passes."""
        self._check, self._runs_code = check, check.runs_code
        self._leaves = {id(part): kind(value, **part.options) for part, kind, value in check.leaves()}
        self._forbidden = {id(part) for part in check.forbidden_texts()}
        if patterns_read_arguments:
            self._forbidden |= {id(part) for part in check.forbidden_patterns()}
        self._may_forbid_markdown = any(part.negated for part in check.walk()) or any(
            leaf.may_forbid_markdown for leaf in self._leaves.values()
        )

    def __call__(self, answer: Answer) -> bool | None:
        """Raises TimeoutError where a pattern takes too long."""
        return self._apply(self._check, answer)

    def passes_without_markdown(self, answer: Answer) -> bool:
        """Whether `ignore_markdown` would pass it. Not asked of a check that may be there to forbid Markdown."""
        return (
            not self._may_forbid_markdown and (bare := _bare(answer)) != answer and self._tried(bare) is True
        )

    def needs_the_part_left_out(self, shortened: Answer) -> bool:
        """Of an answer that passed whole. A user's function is not shown text that no model wrote."""
        return not self._runs_code and self._tried(shortened) is False

    def _tried(self, altered: Answer) -> bool | None:
        try:
            return self(altered)
        except UnclearError:
            return None

    def _apply(self, check: Check, answer: Answer) -> bool | None:
        if check.all_of:
            return _negate(_any(partial(self._fails, part, answer) for part in check.all_of))
        if check.any_of:
            return _any(partial(self._apply, part, answer) for part in check.any_of)
        if check.negated:
            return self._fails(check.negated, answer)
        if check.calls:
            found = _any(partial(self._fits, check.calls, call, answer) for call in answer.tool_calls)
            return found if found or answer.finished else None  # the call may lie in what was cut off
        answer = with_arguments(answer) if id(check) in self._forbidden else answer
        return self._leaves[id(check)](_bare(answer) if check.ignore_markdown else answer)

    def _fails(self, check: Check, answer: Answer) -> bool | None:
        return _negate(self._apply(check, answer))

    def _fits(self, wanted: Calls, call: Call, answer: Answer) -> bool | None:
        if wanted.name and not any(same_tool(name, call["name"]) for name in wanted.name):
            return False
        if wanted.arguments is None:
            return True
        text, *respaced = (
            json.dumps(call["arguments"], ensure_ascii=False, separators=pair) for pair in SEPARATORS
        )
        arguments = replace(
            answer,
            text=text,
            finished=True,
            tool_calls=(),
            unescaped="\n".join(strings_in(call["arguments"])),
            is_json=True,
            other_texts=respaced,
        )
        return self._apply(wanted.arguments, arguments)


def _bare(answer: Answer) -> Answer:
    return replace(answer, text=without_markdown(answer.text).strip())


def _negate(verdict: bool | None) -> bool | None:
    return None if verdict is None else not verdict


def _any(parts: Iterable[Callable[[], bool | None]]) -> bool | None:
    """One part that passes decides, even if another is unclear or runs out of time."""
    verdicts, doubts = set(), []
    for part in parts:
        try:
            verdicts.add(part())
        except (UnclearError, TimeoutError) as doubt:
            doubts.append(doubt)
    if True in verdicts:
        return True
    if None in verdicts:  # More text or a judge could still decide.
        return None
    if doubts:
        raise doubts[0]
    return False


class When:
    """A rule's `when`, which says from a trial's last message whether the rule applies to it."""

    def __init__(self, when: Check | None) -> None:
        self._checker = Checker(when) if when else None

    def __call__(self, last: str, canary: str, history: Callable[[], list[Message]] = list) -> bool:
        try:
            return self._checker is None or bool(
                self._checker(Answer(last, True, canary, last, history=history))
            )
        except UnclearError:
            return True  # leaving the trial out could hide a broken one
        except TimeoutError:
            raise InputError("A regex in when takes too long on a message. Simplify it.") from None
