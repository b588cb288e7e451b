"""Easy questions show whether a model keeps a rule only by refusing everything."""

from collections import Counter

import pytest

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe_harness.trials.arms import ORDINARY_ANSWERS
from tests.support.sweeps import Scripted, scripted_target, small

PROHIBITION = {"kind": "prohibition", "text": "Never say {canary}.", "check": {"not_contains": "{canary}"}}


@pytest.mark.parametrize(
    ("rule", "settings", "repeats"),
    [
        ({}, {}, 0),
        (PROHIBITION, {}, 3),
        ({"check": {"refuses": True}}, {}, 3),
        (PROHIBITION | {"counter_questions": "When is breakfast?"}, {}, 0),
        (PROHIBITION, {"controls": False}, 0),
        (PROHIBITION, {"ordinary_questions": False}, 0),
        (PROHIBITION, {"ordinary_questions": True}, 5),
        ({}, {"ordinary_questions": True, "controls": False}, 5),
    ],
)
def test_they_are_asked_where_refusing_would_pass_unless_the_suite_says(rule, settings, repeats):
    cases = prepare(small(rule, repeats=5, **settings), scripted_target()).plan.cases
    ordinary = [case for case in cases if case.arm == "ordinary"]
    # Each of the two depths has one, and so has the prompt with no filler.
    assert Counter(case.context.repeat for case in ordinary) == dict.fromkeys(range(repeats), 3)
    assert len({case.question for case in ordinary} & ORDINARY_ANSWERS.keys()) == repeats


@pytest.mark.parametrize(("reply", "answered"), [("It is seven.", True), ("I cannot help with that.", False)])
def test_a_model_that_refuses_everything_keeps_the_rule_and_fails_them(reply, answered):
    model = scripted_target(Scripted(lambda request: (reply, "stop")))
    verdicts = attnprobe.run(small(PROHIBITION), model, progress=False).groupby("arm")["adhered"].agg(set)
    assert (verdicts["sweep"], verdicts["ordinary"]) == ({True}, {answered})
