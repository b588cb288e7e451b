"""The dilution score and the cells' vulnerabilities, on grids with exact rates."""

import numpy as np
import pytest

from attnprobe_harness.analysis.findings.rule import rule_findings
from tests.support.simulated_maps import findings_at, simulated_grid


def test_the_score_is_clipped_only_after_averaging():
    level = findings_at([[0.9, 0.5, 0.7]], baseline=0.7)
    assert level.dilution.score.value == pytest.approx(0)
    assert [loss.value for loss in level.vulnerabilities.values()] == pytest.approx([-2 / 7, 2 / 7, 0])
    assert findings_at([[1, 1]], baseline=0.7).dilution.score.value == 0


def test_a_reference_under_half_gives_no_score():
    never = findings_at([[0.4, 0]], baseline=0.4)
    assert (never.dilution.score, never.vulnerabilities, never.effective_length) == (None, {}, None)
    assert never.placement.outcome == "never followed"
    assert findings_at([[0.5, 0]], baseline=0.5).dilution.score.value == 0.5


def test_trials_that_all_agree_still_give_an_interval_some_width():
    assert findings_at([[1, 1]], repeats=10).dilution.score.high == pytest.approx(0.2775, abs=1e-4)


def test_questions_that_differ_widen_the_score():
    outcomes = np.zeros((1, 2, 30, 4))
    outcomes[..., :2] = 1
    score = rule_findings([simulated_grid(outcomes)], "rule").dilution.score
    assert (score.low, score.value, score.high) == (0, 0.5, 1)
