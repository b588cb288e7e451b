"""Lengths and depths, as people type them."""

import pytest

from attnprobe_harness.parsing.numbers import Depth, parse_depths, parse_lengths


@pytest.mark.parametrize(
    "typed", ["8k", "8K", "8 k", "8000", 8000, "8,000", "8_000", "8 000", "8.0k", "8000 tokens"]
)
def test_lengths_as_people_type_them(typed):
    assert parse_lengths([typed, "MAX"]) == (8000, "max")


@pytest.mark.parametrize("typed", ["25%", "25 %", "0.25", 0.25, ".25", "0,25", "25.0%", "25\u00a0%"])
def test_depths_as_people_type_them(typed):
    assert parse_depths([typed, 0, 1]) == tuple(Depth(value, "share") for value in (0, 0.25, 1))


def test_token_offsets():
    assert parse_depths([0, 50, "1k", "5,000"]) == tuple(
        Depth(value, "tokens") for value in (0, 50, 1000, 5000)
    )
    assert parse_depths(["25 tokens"]) == (Depth(25, "tokens"),)
