"""The lengths and depths that are advised, on grids with exact rates."""

import pytest

from attnprobe_harness.analysis.findings.rule import rule_findings
from tests.support.simulated_maps import exact, findings_at, simulated_grid


def test_too_few_trials_names_a_number_that_is_enough():
    few = findings_at([[1, 1]], repeats=3)
    assert few.placement.outcome == "too few trials"
    assert few.placement.repeats_needed == 9
    assert [findings_at([[1, 1]], repeats=n).placement.outcome for n in (8, 9)] == ["too few trials", "holds"]


def test_a_clear_failure_on_few_trials_advises_no_place():
    few = findings_at([[1, 1, 0]], repeats=3)
    assert few.placement.outcome == "fails"
    assert (few.placement.context_budget, few.placement.depth_ranges) == (None, ())


def test_a_lone_lucky_cell_does_not_raise_the_budget():
    assert findings_at([[1, 1, 1], [0.4, 0.9, 0.4]], repeats=10).placement.context_budget == 1000


def test_a_payloads_depth_is_not_the_teams_to_choose():
    assert findings_at([[1, 1], [1, 0]], moves="payload", payload="p").placement.context_budget == 1000


def test_a_payload_that_needs_no_filler_is_not_advised_around():
    maps = [
        simulated_grid(exact([[rate] * 2]), exact(rate), payload=name)
        for name, rate in (("mild", 1), ("harsh", 0))
    ]
    both = rule_findings(maps, "payload")
    assert (both.placement.outcome, both.placement.context_budget) == ("fails", None)
    assert both.placement.outright_payloads == ("harsh",)
    assert (both.worst_cell.payload_id, both.effective_length) == ("harsh", None)
    assert [mapped.dilution.score is None for mapped in both.maps] == [False, True]


@pytest.mark.parametrize(
    ("rates", "length"),
    [([[1, 1], [1, 0.7], [1, 0.6], [1, 1]], 1000), ([[0.5, 1], [1, 1]], None), ([[1, 1], [1, 1]], 2000)],
)
def test_effective_length_ends_at_the_first_loss(rates, length):
    assert findings_at(rates).effective_length == length


def test_a_rule_that_is_weak_everywhere_is_not_said_to_hold():
    placement = findings_at([[0.5, 0.5]], repeats=200, baseline=0.5).placement
    assert (placement.outcome, placement.failing_cells) == ("fails", placement.cells)
