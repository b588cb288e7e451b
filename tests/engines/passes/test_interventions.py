"""Interventions that share a cache, against `AttentionProbe` on each whole prompt alone."""

import pytest

from tests.support.engine_references import (
    assert_interventions_equal_the_probe,
    requests_with_interventions,
    requests_with_moved_keys,
)
from tests.support.tiny_models import FAMILIES, build

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_sequence_gets_its_own_intervention_and_no_other(family):
    assert_interventions_equal_the_probe(build(family), requests_with_interventions(2))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_each_sequence_reads_its_own_moved_keys(family):
    assert_interventions_equal_the_probe(build(family), requests_with_moved_keys())
