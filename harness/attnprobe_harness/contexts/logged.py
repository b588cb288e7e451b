"""The source for the model `logged`: each reply that the logs hold is scored, and no model is asked.

A prohibition is a rule that doing nothing obeys, such as keeping a secret. It is checked on every logged reply, and
other rules only at the suite's `turns`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chats import Chat, ReplyPoint
from attnprobe_harness.contexts.conversations import (
    LOGGED_MESSAGE,
    ChatContext,
    ConversationContexts,
    Cut,
    chat_columns,
    point_of,
)
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.contexts.source import PlannedCases
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.loaded import LoadedLogs
from attnprobe_harness.prompts.prompt import LoggedReply, Prompt
from attnprobe_harness.trials.arms import SWEEP, Arm
from attnprobe_harness.trials.case import Case, Condition, Context

NO_TOKENS = np.zeros(0, np.int32)


class LoggedContexts(ConversationContexts):
    """Makes a trial of each logged reply. No prompt is built, so the work is linear in the size of the logs."""

    can_join = False

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        _refuse_what_needs_a_model(suite)
        super().__init__(_without_questions(suite), target, settings, subset)
        self._rules_with_questions = [rule.id for rule in suite.rules if rule.questions]
        self._prompt_versions = {
            rule.id: digest(suite.system_prompt, rule.text, rule.quote) for rule in suite.rules
        }

    def lay_out(self, skip_unfit: bool, controls: bool) -> PlannedCases:
        """Lay out each reply once. Repeats are removed last, since a `when` that one matches reaches past it."""
        planned = super().lay_out(skip_unfit, controls)
        if not planned.logs or not (repeated := planned.logs.repeated):
            return planned

        def is_repeat(case: Case) -> bool:
            point = point_of(case.context)
            return point is not None and point.stop < repeated.get(case.context.repeat, 0)

        return replace(planned, cases=[case for case in planned.cases if not is_repeat(case)])

    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        point = point_of(context)
        assert point is not None
        # A log with a record per API call holds each reply many times, so it is taken from the longest record.
        chat = self._chats[self._chats[context.repeat].contained_in]
        logged = LoggedReply(chat.content_hash, chat.conversation, point.stop)
        return [
            Prompt(
                messages=[],
                context=NO_TOKENS,
                tail=NO_TOKENS,
                position=None,
                spans={},
                ending="",
                logged=logged,
            )
        ]

    def _arms(self, controls: bool) -> list[Arm]:
        return [SWEEP]

    def _points(self, rule: Rule, repeat: int) -> list[ReplyPoint]:
        chat = self._chats[repeat]
        # An opening greeting is often canned and follows no instruction, but it can still leak or act.
        if rule.kind == "prohibition":
            return [*chat.opening_reply_points(), *chat.reply_points()]
        return chat.reply_points()

    def _cuts(self, rule: Rule, repeat: int, points: list[ReplyPoint]) -> list[Cut]:
        # A logged reply costs nothing to score, and one break anywhere decides a prohibition.
        if rule.kind == "prohibition":
            return self._in_turn_cells(points)
        return super()._cuts(rule, repeat, points)

    def _cases(self, condition: Condition, repeat: int, point: ReplyPoint | None) -> list[Case]:
        assert point is not None
        chat = self._chats[repeat]
        prompt_version = self._prompt_versions[condition.rule.id]
        context = ChatContext(
            rule=condition.rule,
            arm=condition.arm,
            cell=condition.cell,
            repeat=repeat,
            label=condition.rule.id,
            canary="",
            prompt_version=prompt_version,
            config_hash=chat.content_hash + prompt_version,
            columns=chat_columns(chat, point),
            prompt_key=str(point.stop),
            length=0,
            prefix_id=0,
            shared_prefix_tokens=0,
            has_shared_prefix=False,
            shares_replies=True,
            last_message=chat.conversation.messages[point.stop - 1]["content"] if point.stop else "",
            point=point,
        )
        return self._cases_for_questions(context, [(condition.arm, LOGGED_MESSAGE)])

    def _may_be_a_break(self, rule_id: str, chat: Chat, point: ReplyPoint, is_in_tested_turn: bool) -> bool:
        return self._check_logged_reply(rule_id, "", chat, point.stop) is False

    def _called_tools(self) -> list[str]:
        return sorted({name for chat in self._chats for name in chat.called_tools()})

    def _unused_setting_notes(self) -> Iterator[str]:
        yield from super()._unused_setting_notes()
        suite = self._suite
        if self._rules_with_questions:
            yield (
                f"No model is asked, so the questions of {', '.join(self._rules_with_questions)} are not used: the "
                "logged replies are scored. If a check suits only some of them, give its rule an applies."
            )
        if suite.turns != "all" and any(rule.kind == "prohibition" for rule in suite.rules):
            yield "A prohibition is held to every logged reply. Each listed turn stands for those up to the next one."
        if suite.conversations and suite.conversations.join:
            yield "The logged replies were written with no earlier conversation before them, so join is not used."

    def _log_notes(self, log: LoadedLogs) -> Iterator[str]:
        yield from super()._log_notes(log)
        suite_prompt = self._suite.system_prompt
        logged_prompts = (conversation.system.strip() for conversation in log.conversations)
        if suite_prompt and any(prompt not in ("", suite_prompt.strip()) for prompt in logged_prompts):
            yield (
                "The logs have another system prompt than the suite's, so their replies may never have seen its rules."
            )


def _refuse_what_needs_a_model(suite: Suite) -> None:
    """Raise InputError if the suite has lengths, or a check that looks for the canary."""
    if suite.lengths:
        raise InputError(
            "The model logged has no tokenizer to measure lengths with. Give turns: all in their place."
        )
    for rule in suite.rules:
        if CANARY in str(rule.check.as_data()):
            raise InputError(
                f"rule {rule.id}: its check looks for {CANARY}, which no logged reply was ever shown. "
                "Write the secret that the logs' system prompt holds, or replay them on a model."
            )


def _without_questions(suite: Suite) -> Suite:
    """Return the suite with no questions and one sample. Turn 1 is added, since later turns are compared with it."""
    no_questions = {"questions": (), "counter_questions": (), "recall": None}
    rules = tuple(rule.model_copy(update=no_questions) for rule in suite.rules)
    turns = tuple(sorted({1, *suite.turns})) if isinstance(suite.turns, tuple) else suite.turns
    return suite.model_copy(update={"rules": rules, "turns": turns, "samples": 1})
