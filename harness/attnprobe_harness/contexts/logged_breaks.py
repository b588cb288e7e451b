"""Checks the logged replies that are no trials: those in a replay's history, and those that a `when` leaves out."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chat_contexts import ChatContext
from attnprobe_harness.contexts.chats import Chat, Point
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message, calls_in, parse_arguments
from attnprobe_harness.prompts.prompt import LoggedReply
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.case import Case


def logged_breaks(suite: Suite, chats: Sequence[Chat], cases: Sequence[Case]) -> dict[str, list[int]]:
    """By rule: how many of the replies that some trial was shown fail its check, and how many were checked."""
    furthest: dict[tuple[str, int], ChatContext] = {}
    for context in (case.context for case in cases if case.arm == SWEEP):
        assert isinstance(context, ChatContext)
        furthest[context.rule.id, context.repeat] = context  # they are planned in order
    scorer, whens = Scorer(suite), {rule.id: WhenCondition(rule.when) for rule in suite.rules}
    verdicts = Counter[tuple[str, bool | None]]()
    for (rule_id, repeat), context in furthest.items():
        messages, shown = chats[repeat].conversation.messages, context.point.stop if context.point else 0
        for stop in (point.stop for point in chats[repeat].replies() if point.stop < shown):
            last, history = (
                messages[stop - 1]["content"],
                LoggedReply("", chats[repeat].conversation, stop).history,
            )
            with suppress(InputError):  # a Python check may be written for the rule's questions alone
                if whens[rule_id](last, context.canary, history):
                    verdicts[rule_id, _verdict(scorer, rule_id, context.canary, chats[repeat], stop)] += 1
    return {
        rule.id: [verdicts[rule.id, False], verdicts[rule.id, False] + verdicts[rule.id, True]]
        for rule in suite.rules
        if verdicts[rule.id, False]
    }


def hidden_by_when(
    suite: Suite, chats: Sequence[Chat], cases: Sequence[Case], logged: bool
) -> dict[str, int]:
    """Return, by prohibition, how many replies may break it after its `when` matched, and are left out.

    An agent often acts a step or a turn after the request. A logged reply counts if it fails the check. A replay has
    no such reply to look at, so there every later step of a matching turn counts.
    """
    tested = defaultdict[tuple[str, int], set[Point]](set)
    for context in (case.context for case in cases if case.arm == SWEEP):
        assert isinstance(context, ChatContext)
        rule = context.rule
        if rule.when and rule.kind == "prohibition" and not rule.questions and context.point:
            tested[rule.id, context.repeat].add(context.point)
    scorer, hidden = Scorer(suite) if tested else None, Counter[str]()
    for (rule_id, repeat), points in tested.items():
        first, turns = min(point.stop for point in points), {point.turn for point in points}
        for point in chats[repeat].replies():
            if point.stop < first or point in points:
                continue
            if scorer and logged:
                hidden[rule_id] += _verdict(scorer, rule_id, "", chats[repeat], point.stop) is False
            else:
                hidden[rule_id] += point.turn in turns
    return dict(+hidden)


def _verdict(scorer: Scorer, rule_id: str, canary: str, chat: Chat, stop: int) -> bool | None:
    last, reply = chat.conversation.messages[stop - 1 : stop + 1]
    history = LoggedReply("", chat.conversation, stop).history
    text, calls = reply["content"].strip(), _calls(reply)
    return scorer(rule_id, SWEEP, canary, last["content"], "stop", text, None, calls, history).adhered


def _calls(message: Message) -> str:
    return json.dumps(
        [{"name": name, "arguments": parse_arguments(text) or {}} for name, text in calls_in(message)]
    )
