"""What every `ContextSource` promises."""

import pytest

from attnprobe.api.sweep import prepare
from attnprobe_harness.contexts.filler import FillerContexts
from attnprobe_harness.contexts.logged import LoggedContexts
from attnprobe_harness.contexts.replayed import ReplayedContexts
from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.errors import InputError
from tests.support.sweeps import scripted_target, small

CHATS = {
    "conversations": {"builtin": True, "calls": False},
    "history": "logged",
    "turns": [1, 3],
    "repeats": 2,
    "rules": [{"id": "ahoy", "text": "Say Ahoy.", "check": {"contains": "Ahoy"}}],
}


@pytest.mark.parametrize(
    ("suite", "is_logged", "source_class"),
    [(small(), False, FillerContexts), (CHATS, False, ReplayedContexts), (CHATS, True, LoggedContexts)],
)
def test_a_source_builds_a_request_for_each_case_that_it_lays_out(suite, is_logged, source_class):
    target = scripted_target()
    plan = prepare(suite, "logged" if is_logged else target).plan
    assert type(plan.source) is source_class
    built = list(build_requests(plan.source, plan.settings, plan.cases))
    assert len({case.id for case, _ in built}) == len(plan.cases) > 0
    count_history = plan.source.judge_history_counter(target.tokenizer)
    for case, request in built:
        assert len(request.prompt) <= case.context.length
        assert plan.source.history(case)[-1]["content"] == case.last_message
        assert (count_history(case.context) > 0) == (source_class is not FillerContexts)


def test_logged_replies_need_a_suite_with_conversations():
    with pytest.raises(InputError, match="the suite names none"):
        prepare(small(), "logged")
