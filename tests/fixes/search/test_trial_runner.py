"""The runs of a search reuse each other's replies."""

import pytest

import attnprobe
from tests.support.fixable_models import (
    AHOY,
    FACT,
    FORMAT,
    model,
    suite_of,
    swept_and_fixed,
)


@pytest.mark.slow
def test_a_later_call_with_other_winners_asks_for_no_prompt_twice(tmp_path):
    target = model(lambda seen: f"Ahoy! {seen.code}" if "\n" in seen.last or not seen.long else "No.")
    swept_and_fixed(tmp_path, suite_of(FORMAT, FACT), target)
    asked = {request.id for request in target.backend.requests}
    target.backend.requests.clear()
    assert attnprobe.fix(tmp_path, target, rules="fact", progress=False)["rules"][0]["outcome"] == "fixed"
    # Only the prompt that holds both rules is new, since it now has one fix.
    assert all(AHOY in request.prompt.messages[0]["content"] for request in target.backend.requests)
    assert asked.isdisjoint(request.id for request in target.backend.requests)
