"""A history teaches as well as distracts, so a replay first checks the replies that the history holds."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message, calls_in, parse_arguments
from attnprobe_harness.prompts.prompt import LoggedReply
from attnprobe_harness.scoring.checker import When
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.suite import Suite
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.case import Case
from attnprobe_harness.trials.chat_contexts import ChatContext
from attnprobe_harness.trials.chats import Chat


def logged_breaks(suite: Suite, chats: Sequence[Chat], cases: Sequence[Case]) -> dict[str, list[int]]:
    """By rule: how many of the replies that some trial was shown fail its check, and how many were checked."""
    furthest: dict[tuple[str, int], ChatContext] = {}
    for context in (case.context for case in cases if case.arm == SWEEP):
        assert isinstance(context, ChatContext)
        furthest[context.rule.id, context.repeat] = context  # they are planned in order
    scorer, whens = Scorer(suite), {rule.id: When(rule.when) for rule in suite.rules}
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
                    reply = messages[stop]["content"].strip(), None, _calls(messages[stop])
                    verdicts[
                        rule_id, scorer(rule_id, SWEEP, context.canary, last, "stop", *reply, history).adhered
                    ] += 1
    return {
        rule.id: [verdicts[rule.id, False], verdicts[rule.id, False] + verdicts[rule.id, True]]
        for rule in suite.rules
        if verdicts[rule.id, False]
    }


def _calls(message: Message) -> str:
    return json.dumps(
        [{"name": name, "arguments": parse_arguments(text) or {}} for name, text in calls_in(message)]
    )
