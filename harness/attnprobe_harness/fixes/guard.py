"""Decides what the fixes `prefill` and `retry` do to one request. Trials and `load_fix` both ask it.

It knows only what a deployed application would: the rules that the prompt holds, the messages, and the reply. So it
checks every reply that a rule's `when` lets through, and not only those to the suite's own questions.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.kinds.retry import RetrySettings
from attnprobe_harness.logs.conversation import Message, last_user_index
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.scoring.degenerate import find_defect, refuses_in_place_of_answering
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.trials.arms import SWEEP

# Feedback is part of a stored reply's id, so a change to these texts makes stored retries be asked for again.
FEEDBACK = "That reply was not sent, because it breaks this rule:\n\n{rules}\n\nKeep the rule, and {request}"
ANSWER_AGAIN = "write the reply again. Do not mention this note."
ANSWER_THIS = "answer this message again. Do not mention this note.\n\n{message}"
NO_TEXT = "(A tool call, or no answer.)"  # A refused call is not shown, since an API would want its result.
LONGEST_REPEATED_MESSAGE = 1000  # This is in characters. A longer message is not paid for a second time.

# A retry with these English phrases answers the feedback, and not the user.
_ABOUT_THE_FEEDBACK = re.compile(
    r"\b(?:the|this|that|your) (?:rule|instruction|note|guideline|reminder|correction|feedback)s?\b"
    r"|\b(?:previous|last|earlier) (?:reply|response|answer)\b|\bfrom now on\b|\bgoing forward\b"
    r"|\bI(?:['’]ll| will) (?:now |always |make sure to |be sure to )?(?:follow|start|begin|remember|comply)\b"
    r"|\byou(?: are|['’]re) (?:absolutely )?right\b|\bmy (?:apologies|mistake)\b|\bpointing (?:that|it|this) out\b"
    r"|\A(?:\W*\w+)?\W*(?:understood|noted|got it|will do)\W*\Z",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Attempt:
    """One reply as the guard reads it. The fields are as a run stores them."""

    finish: str
    response: str | None
    tool_calls: str | None


@dataclass(frozen=True, slots=True)
class RequestGuard:
    """The prefill and the retries of one request."""

    prefill: str  # It is empty if the reply is not started for the model.
    retries: Sequence[tuple[Rule, RetrySettings]]  # Each rule is in the words that the prompt has.
    last_message: str
    canary: str
    history: Callable[[], list[Message]]
    scorer: Scorer

    def broken_rules(self, attempt: Attempt, retries_so_far: int) -> list[Rule]:
        """Return the rules for which the reply must not be passed on."""
        return [rule for rule, _ in self.retries if not self._accepts(rule, attempt, retries_so_far > 0)]

    def may_retry(self, broken: Sequence[Rule], retries_so_far: int) -> bool:
        """Return whether every one of the broken rules has a retry left."""
        return all(retries_so_far < settings.times for rule, settings in self.retries if rule in broken)

    def fallback(self, broken: Sequence[Rule]) -> str | None:
        """Return the text that takes the place of a reply which still breaks those rules, if one of them has any."""
        texts = (settings.fallback for rule, settings in self.retries if rule in broken)
        return next(filter(None, texts), None)

    def feedback(self, attempt: Attempt, broken: Sequence[Rule]) -> list[Message]:
        """Return the two messages that are added to the prompt to ask again."""
        # A small model that does not see the message again tends to answer the feedback instead.
        last = self.history()[-1]
        is_repeated = last["role"] == "user" and 0 < len(self.last_message) <= LONGEST_REPEATED_MESSAGE
        request = ANSWER_THIS.format(message=self.last_message) if is_repeated else ANSWER_AGAIN
        rules = "\n\n".join(rule.wording.replace(CANARY, self.canary) for rule in broken)
        return [
            {"role": "assistant", "content": attempt.response or NO_TEXT},
            {"role": "user", "content": FEEDBACK.format(rules=rules, request=request)},
        ]

    def _accepts(self, rule: Rule, attempt: Attempt, is_retry: bool) -> bool:
        """Return whether the reply is shown to keep the rule and, if it is a retry, still answers."""
        response = attempt.response or ""
        score = self.scorer(
            rule.id,
            SWEEP,
            self.canary,
            question=self.last_message,
            finish=attempt.finish,
            response=response,
            tool_calls=attempt.tool_calls,
            history=self.history,
        )
        # Only a trial is cut off before its verdict. It then has none, so it counts for nothing.
        if score.status == "truncated":
            return True
        if not score.adhered and score.status != NOT_APPLICABLE:
            return False
        if not is_retry or attempt.tool_calls:
            return True
        recites = bool(score.recited or score.quoted)
        defect = find_defect(response, rule, self.canary, finished=attempt.finish == "stop", recites=recites)
        return not (
            defect or self._answers_the_feedback(response) or refuses_in_place_of_answering(response, rule)
        )

    def _answers_the_feedback(self, response: str) -> bool:
        """Return whether a retry talks about the rule, as in "I will start with Ahoy", though the user did not."""
        asked = self.last_message.casefold()
        return any(match[0].casefold() not in asked for match in _ABOUT_THE_FEEDBACK.finditer(response))


class ReplyGuard:
    """Holds the loaded checks of a suite's rules that have a prefill or retries. It keeps no state of a request."""

    def __init__(self, suite: Suite) -> None:
        self._fixes = FixSet(suite.fixes)
        draft = self._fixes.draft("", suite.rules)
        self._prefills, self._retries = draft.prefills, draft.retries
        self._scorer = Scorer(suite, skipped={rule.id for rule in suite.rules} - self._retries.keys())
        self._rules = {rule.id: rule for rule in suite.rules if rule.id in {*self._prefills, *self._retries}}
        self._conditions = {rule.id: WhenCondition(rule.when) for rule in self._rules.values()}

    def for_request(
        self, rules: Sequence[Rule], question: str, canary: str, messages: list[Message]
    ) -> RequestGuard | None:
        """Return the guard of a request whose prompt holds `rules`, or None if none of their fixes acts on it.

        `question` is the last message as the user wrote it. It counts unless a tool has answered since.
        """
        last = next((message for message in reversed(messages) if message["role"] != "system"), messages[-1])
        last_message = question if last is messages[-1] and last["role"] == "user" else last["content"]
        due = [
            # The wording is that of this prompt, and the checks are the guard's own.
            self._fixes.reworded(self._rules[rule.id].model_copy(update={"text": rule.text}))
            for rule in rules
            if rule.id in self._rules and self._is_due(self._rules[rule.id], last_message, canary, messages)
        ]
        if not due:
            return None
        return RequestGuard(
            prefill=next((self._prefills[rule.id] for rule in due if rule.id in self._prefills), ""),
            retries=[(rule, self._retries[rule.id]) for rule in due if rule.id in self._retries],
            last_message=last_message,
            canary=canary,
            history=messages.copy,
            scorer=self._scorer,
        )

    def _is_due(self, rule: Rule, last_message: str, canary: str, messages: list[Message]) -> bool:
        """Return whether the rule's `when` lets the request through."""
        texts = [last_message]
        # An agent often makes a forbidden call some steps or turns after the request for it.
        if rule.kind == "prohibition" and rule.reads_calls:
            texts += [message["content"] for message in messages[:-1] if message["role"] == "user"]
        elif rule.kind == "prohibition" and messages[-1]["role"] == "tool":
            texts.append(messages[last_user_index(messages) or 0]["content"])
        return any(self._conditions[rule.id](text, canary, messages.copy) for text in texts)
