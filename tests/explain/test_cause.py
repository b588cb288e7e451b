"""The cause, on simulated models whose loss is known to come from distance, from crowding, or from neither."""

from collections import Counter

import numpy as np
import pytest

from attnprobe_harness.explain.cause import REMEDY_CONTROLS, weigh_cause
from attnprobe_harness.stats.paired import PairedOutcomes

HARM, QUESTIONS = 4.0, 4  # takes adherence from about 88% to 26%
# How much of the harm is left, from whether the rule is still far and whether the filler is still in view.
WORLDS = {
    "distance": lambda far, crowded: far,
    "crowding": lambda far, crowded: crowded,
    "either": lambda far, crowded: far and crowded,
    "both": lambda far, crowded: far or crowded,
    "neither": lambda far, crowded: True,
}
STATES = {
    "unbiased": (1, 1),
    "near_placebo": (1, 1),
    "near": (0, 1),
    "thinned": (1, 0),
    "near_thinned": (0, 0),
}


def simulated(world, repeats, seed, artefact=0.0):
    """`artefact` is the harm that thinning does of itself."""
    random, shape = np.random.default_rng(seed), (repeats - -(-repeats // 4), QUESTIONS)
    asked = 2.5 + np.linspace(-0.5, 0.5, QUESTIONS) + random.logistic(size=shape)
    long = asked + random.normal(0, 0.7, (shape[0], 1)) + random.normal(0, 0.7, shape)
    scores = {
        name: long - HARM * WORLDS[world](*state) - artefact * (not state[1]) + random.normal(0, 0.7, shape)
        for name, state in STATES.items()
    }
    scores |= {
        "baseline": asked,
        "control": long,
        "thinned_control": long - artefact + random.normal(0, 0.7, shape),
    }
    pairs = PairedOutcomes.of(
        {name: (score > 0).ravel() for name, score in scores.items()}, np.repeat(range(shape[0]), QUESTIONS)
    )
    return weigh_cause(dict.fromkeys(REMEDY_CONTROLS, pairs), pairs).name


def named(world, repeats, draws=300, **settings):
    return Counter(simulated(world, repeats, seed, **settings) for seed in range(draws))


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.slow
def test_the_right_cause_is_named_and_a_wrong_one_hardly_ever(world):
    many, few = named(world, 30), named(world, 10)
    assert many[world] >= 0.9 * 300
    assert all(300 - counts[world] - counts["inconclusive"] <= 0.05 * 300 for counts in (many, few))


def test_thinning_that_breaks_a_holding_cell_does_not_clear_crowding():
    assert named("crowding", 30, artefact=HARM) == {"inconclusive": 300}
