"""The schedule by which the samples of a comparison are drawn."""

from collections import Counter
from itertools import islice

from attnprobe.api.catalog import find_suite
from attnprobe_harness.compare.samples import schedule_samples
from tests.support.rival_models import SUITE


def test_every_rule_and_length_gets_an_equal_share():
    schedule = islice(schedule_samples({"part": find_suite(SUITE)}, seed=0), 60)
    assert set(Counter((sample.rule_id, sample.length) for sample in schedule).values()) == {10}
