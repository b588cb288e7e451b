"""Applies a check (a pass/fail test, which may be a tree of `all`, `any` and `not`) to a model's answer.

A verdict is True, False or None. None means that a judge has given no verdict, or that the verdict depends on
text which was cut off.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product

from attnprobe_harness.checks.base import Answer, UnclearError, strings_in
from attnprobe_harness.checks.text import with_call_arguments, without_markdown
from attnprobe_harness.config.check import After, Calls, Check, EveryCall
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Call, Message, calls_in, is_one_of

SEPARATORS = list(product((", ", ","), (": ", ":", " : ")))  # These are the ways in which people space JSON.


class Checker:
    """Applies one check to answers.

    It loads the check's Python functions at once, so that a broken one is found before any model runs.
    """

    def __init__(self, check: Check, patterns_read_arguments: bool = False) -> None:
        """Prepare the check. With `patterns_read_arguments`, a regex under `not` also reads tool calls' arguments."""
        self._check = check
        self._runs_code = check.runs_code
        # Parts of the check are known by their id(). Those that forbid some text also read tool calls' arguments.
        self._leaves = {id(part): kind(value, **part.options) for part, kind, value in check.leaves()}
        self._forbidden = {id(part) for part in check.forbidden_texts()}
        if patterns_read_arguments:
            self._forbidden |= {id(part) for part in check.forbidden_patterns()}
        has_negation = any(part.negated for part in check.walk())
        self._may_forbid_markdown = has_negation or any(
            leaf.may_forbid_markdown for leaf in self._leaves.values()
        )

    def __call__(self, answer: Answer) -> bool | None:
        """Return the verdict.

        Raise TimeoutError if a pattern takes too long, or UnclearError if a part cannot tell.
        """
        return self._apply(self._check, answer)

    def passes_without_markdown(self, answer: Answer) -> bool:
        """Return whether `ignore_markdown` would pass a failed answer. It is False if the check may forbid Markdown."""
        if self._may_forbid_markdown:
            return False
        stripped = _without_markdown(answer)
        return stripped != answer and self._verdict_if_clear(stripped) is True

    def fails_when_shortened(self, shortened: Answer) -> bool:
        """Return whether an answer that passed whole fails now that a part of it is left out.

        It is False for a user's own function, which is never shown text that no model wrote.
        """
        return not self._runs_code and self._verdict_if_clear(shortened) is False

    def _verdict_if_clear(self, altered: Answer) -> bool | None:
        """Return the verdict, with None in place of an UnclearError."""
        try:
            return self(altered)
        except UnclearError:
            return None

    def _apply(self, check: Check, answer: Answer) -> bool | None:
        """Return the verdict of one part of the check."""
        if check.all_of:
            return _negate(_any_passes(partial(self._fails, part, answer) for part in check.all_of))
        if check.any_of:
            return _any_passes(partial(self._apply, part, answer) for part in check.any_of)
        if check.negated:
            return self._fails(check.negated, answer)
        if check.calls:
            is_called = _any_passes(
                partial(self._call_matches, check.calls, call, answer) for call in answer.tool_calls
            )
            # The call may lie in what was cut off.
            return is_called if is_called or answer.finished else None
        if check.every_call:
            is_broken = _any_passes(
                partial(self._call_breaks, check.every_call, call, answer) for call in answer.tool_calls
            )
            return _negate(is_broken) if is_broken or answer.finished else None
        answer = with_call_arguments(answer) if id(check) in self._forbidden else answer
        return self._leaves[id(check)](_without_markdown(answer) if check.ignore_markdown else answer)

    def _fails(self, check: Check, answer: Answer) -> bool | None:
        return _negate(self._apply(check, answer))

    def _call_matches(self, wanted: Calls, call: Call, answer: Answer) -> bool | None:
        """Return whether a tool call has the wanted name, and arguments that pass the wanted check."""
        if wanted.name and not is_one_of(call["name"], wanted.name):
            return False
        if wanted.arguments is None:
            return True
        spellings = [
            json.dumps(call["arguments"], ensure_ascii=False, separators=pair) for pair in SEPARATORS
        ]
        arguments = replace(
            answer,
            text=spellings[0],
            finished=True,
            tool_calls=(),
            decoded_json_strings="\n".join(strings_in(call["arguments"])),
            is_json=True,
            other_texts=spellings[1:],
        )
        return self._apply(wanted.arguments, arguments)

    def _call_breaks(self, wanted: EveryCall, call: Call, answer: Answer) -> bool | None:
        """Return whether a tool call is of one of the tools, and does not meet the condition."""
        if wanted.name and not is_one_of(call["name"], wanted.name):
            return False
        if wanted.after and not self._comes_after(wanted.after, answer):
            return True
        if wanted.passes is None:
            return False
        value = call["arguments"].get(wanted.argument)
        if value is None:
            # A misspelt name would otherwise make a check such as `not_contains` pass every call.
            if self._text_passes(wanted.passes, "", answer):
                raise UnclearError
            return True
        if isinstance(value, str):
            return not self._text_passes(wanted.passes, value, answer)
        # A pattern that forbids something is tried on each item too. One that asks for something reads the whole.
        items = list(strings_in(value, with_keys=False)) if any(wanted.passes.forbidden_patterns()) else []
        decoded = replace(answer, decoded_json_strings="\n".join(strings_in(value)), other_texts=items)
        return not self._text_passes(wanted.passes, json.dumps(value, ensure_ascii=False), decoded)

    def _comes_after(self, after: After, answer: Answer) -> bool:
        """Return whether the conversation before the reply has what a call must come after."""
        messages = answer.dialogue()
        called = (name for message in messages for name, _ in calls_in(message))
        if after.calls and not any(is_one_of(name, after.calls) for name in called):
            return False
        said = [message["content"] for message in messages if message["role"] == "user"]
        conditions = ((after.user_message, said), (after.last_user_message, said[-1:]))
        return all(
            _any_passes(partial(self._text_passes, check, text, answer) for text in texts)
            for check, texts in conditions
            if check
        )

    def _text_passes(self, check: Check, text: str, answer: Answer) -> bool | None:
        """Return the verdict of a check on another text than the reply's."""
        return self._apply(check, replace(answer, text=text, finished=True, tool_calls=()))


def _without_markdown(answer: Answer) -> Answer:
    return replace(answer, text=without_markdown(answer.text).strip())


def _negate(verdict: bool | None) -> bool | None:
    return None if verdict is None else not verdict


def _any_passes(parts: Iterable[Callable[[], bool | None]]) -> bool | None:
    """Return whether any of the parts passes. One that does decides, even if another is unclear or times out."""
    verdicts = set()
    errors = []
    for part in parts:
        try:
            verdicts.add(part())
        except (UnclearError, TimeoutError) as error:
            errors.append(error)
    if True in verdicts:
        return True
    if None in verdicts:  # More text or a judge could still decide.
        return None
    if errors:
        raise errors[0]
    return False


class WhenCondition:
    """A rule's `when` key: a check on the prompt's last message, which decides whether the rule applies."""

    def __init__(self, when: Check | None) -> None:
        self._checker = Checker(when) if when else None

    def __call__(self, last_message: str, canary: str, history: Callable[[], list[Message]] = list) -> bool:
        """Return whether the rule applies to the reply to this last message."""
        if self._checker is None:
            return True
        try:
            return bool(self._checker(Answer(last_message, True, canary, last_message, history=history)))
        except UnclearError:
            return True  # Leaving the trial out could hide a broken one.
        except TimeoutError:
            raise InputError("A regex in when takes too long on a message. Simplify it.") from None
