"""The sentences with which `fix` and `compare` explain their results."""

import pytest

from attnprobe_harness.compare import result
from attnprobe_harness.compare.samples import DEGENERATE, STOCK_REPLY, UNANSWERED
from attnprobe_harness.fixes.result import SideEffect
from attnprobe_harness.report.fix_output import harm_line


def test_harm_is_stated_as_the_rate_of_the_bad_outcome():
    effect = SideEffect("adherence", "fact", before=1, after=0, low=-1, high=-0.8, pairs=16, harmed=True)
    assert "long prompts in which fact is broken: 0% without it, and 100% with it" in harm_line([effect])


@pytest.mark.parametrize(
    ("reason", "cause", "remedy"),
    [
        (result.RESTS_ON_REFUSES, "the check rests on `refuses`", "judge"),
        (result.JUDGED_BY_A_CANDIDATE, "the judge is one of the models", "Name another with --judge"),
        (result.NOT_DRAWN, "the draws run out", "Raise the budget."),
        (result.NO_TOOLS, "not every model can call tools", "without rules on tool calls"),
        (result.NO_OCCASION, "no reply of any model", "Add questions"),
        (result.UNEVEN_OCCASIONS, "only one model's reply meets", "Use questions"),
        (result.MIXED_VERSIONS, "more than one version", "Pin its version"),
        (result.UNTRUSTED_VERDICTS[DEGENERATE], "one model passed by copying", "Add counter_questions"),
        (result.UNTRUSTED_VERDICTS[STOCK_REPLY], "a reply that it gives to most prompts", "`answers`"),
        (result.UNTRUSTED_VERDICTS[UNANSWERED], "a refusal of everything keeps this rule", "`answers`"),
    ],
    ids=lambda text: text[:20],
)
def test_a_reason_for_no_winner_gives_its_cause_and_then_a_remedy(reason, cause, remedy):
    assert reason.index(cause) < reason.rindex(remedy)


def test_rules_that_share_a_reason_share_a_line():
    obstacles = [("sea", "why."), ("door", "other."), ("sky", "why."), ("sea", "why.")]
    assert result.group_by_reason(obstacles) == ["sea, sky: why.", "door: other."]
