"""The verdict and its intervals, where the truth is known. `pytest -s -n 0` prints the rates."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from attnprobe_harness.explain.cell_choice import choose_cells
from attnprobe_harness.explain.settings import DEFAULT_CELLS
from attnprobe_harness.explain.verdict import repeats_needed, weigh_evidence
from attnprobe_harness.stats.paired import PairedOutcomes
from tests.support.simulated_causes import World, indices

pytestmark = pytest.mark.slow


def simulate(world, draws=1000):
    """Return the share of draws with each verdict, and with each interval around its true value."""
    rates = {
        name: values.mean(axis=(0, 3))
        for name, values in replace(world, repeats=100_000).draw(draws)[0].items()
    }
    counts, layout = Counter(), world.layout()
    for seed in range(draws):
        outcomes, _ = world.draw(seed)
        cells = choose_cells(world.sweep(layout, outcomes), DEFAULT_CELLS)
        evidence = weigh_evidence(world.pairs(outcomes, cells))
        true = {name: rate[*indices(cells)].mean() for name, rate in rates.items()}
        loss = true["baseline"] - true["unbiased"]
        truths = {
            "loss": loss,
            "share": (true["restore"] - max(true["unbiased"], true["placebo"])) / loss,
            "starving": true["baseline"] - true["starved"],
        }
        counts[evidence.verdict] += 1
        for name, truth in truths.items():
            interval = getattr(evidence, name)
            if interval is None or interval.low is None:
                counts[f"{name} unbounded"] += 1
            else:
                counts[name] += interval.low <= truth <= interval.high
    # An interval with no bounds says nothing, so coverage is among the others.
    shares = Counter({name: count / (draws - counts[f"{name} unbounded"]) for name, count in counts.items()})
    print(world, dict(shares), {name: round(float(rate.min()), 2) for name, rate in rates.items()})
    return shares


def assert_coverage(shares):
    assert all(0.92 <= shares[name] <= 0.98 for name in ("loss", "share", "starving")), shares
    assert shares["share unbounded"] <= 0.01


def test_a_planted_mediator_is_called_dilution():
    shares = simulate(World(mediated=1))
    assert shares["dilution"] >= 0.9
    assert_coverage(shares)


def test_a_mere_correlation_is_not():
    shares = simulate(World(mediated=0))
    assert shares["dilution"] + shares["partly dilution"] <= 0.05
    assert shares["not restored by attention"] >= 0.8
    assert_coverage(shares)


def test_choosing_the_worst_cells_of_a_flat_map_finds_no_loss():
    """Their trials are merely unlucky, so on the repeats that chose them anything would look like a rescue."""
    world, verdicts = World(mediated=1, harm=0, filler_spread=0), Counter()
    layout = world.layout()
    for seed in range(200):
        outcomes, _ = world.draw(seed)
        outcomes = {
            name: np.random.default_rng([seed, at]).random(v.shape) < 0.75
            for at, (name, v) in enumerate(outcomes.items())
        }
        outcomes["baseline"][:] = outcomes["baseline"][:, :1, :1].copy()
        if cells := choose_cells(world.sweep(layout, outcomes), DEFAULT_CELLS):
            verdicts[weigh_evidence(world.pairs(outcomes, cells)).verdict] += 1
    assert verdicts.total() > 100
    assert verdicts["dilution"] + verdicts["partly dilution"] <= 0.05 * verdicts.total()
    assert verdicts.most_common(1)[0][0] == "no loss"


def test_the_repeats_asked_for_usually_settle_it():
    world, settled = World(mediated=1, repeats=8, questions=1), []
    for seed in range(60):
        outcomes, _ = world.draw(seed)
        cells = choose_cells(world.sweep(world.layout(), outcomes), 1)
        if cells and weigh_evidence(pairs := world.pairs(outcomes, cells)).verdict == "inconclusive":
            larger = replace(world, repeats=repeats_needed(pairs) or pytest.fail("no number of repeats"))
            assert larger.repeats > 8
            settled.append(
                weigh_evidence(larger.pairs(larger.draw(seed)[0], cells)).verdict != "inconclusive"
            )
    assert len(settled) > 15
    assert np.mean(settled) > 0.5


def test_few_repeats_leave_room_for_fillers_that_fail_as_a_whole():
    """A fifth of them do, and the others hardly ever, so 7 fillers often all look alike."""
    random, truth, covered, dismissed = np.random.default_rng(0), 0.8 * 0.97, [], []
    for _ in range(300):
        most = ((random.random((7, 1)) < 0.8) & (random.random((7, 12)) < 0.97)).ravel()
        every, fillers = np.ones(84), np.repeat(range(7), 12)
        fixed = {"baseline": every, "unstarved": every, "starved": 0 * every, "placebo": 0 * every}
        share = weigh_evidence(
            PairedOutcomes.of({**fixed, "unbiased": 0 * every, "restore": most}, fillers)
        ).share
        covered.append(share.low <= truth <= share.high)
        dismissed.append(
            weigh_evidence(PairedOutcomes.of({**fixed, "unbiased": most, "restore": every}, fillers)).verdict
        )
    assert np.mean(covered) >= 0.92
    assert dismissed.count("no loss") <= 0.05 * len(dismissed)
