"""The files that `fix` writes apply the fix as it was tested."""

import runpy

import pytest

import attnprobe
from tests.support.fixable_models import (
    AHOY,
    FACT,
    FORMAT,
    needs_a_reminder,
    pirate,
    quoting,
    swept_and_fixed,
)


@pytest.mark.slow
def test_the_reminder_code_puts_it_after_a_context_that_is_in_the_users_message(tmp_path):
    swept_and_fixed(tmp_path, quoting(FORMAT, FACT), target := pirate(needs_a_reminder))
    sent = next(
        r.prompt.messages for r in target.backend.requests if AHOY in r.prompt.messages[-1]["content"]
    )
    plain = [sent[0], {"role": "user", "content": sent[1]["content"].replace(f"{AHOY}\n\n", "")}]
    assert runpy.run_path(tmp_path / "fix/remind.py")["remind"](plain, "Is it raining?", 300) == sent
    with pytest.warns(UserWarning, match="earlier fix"):
        attnprobe.fix(tmp_path, target, rules="fact", progress=False)
    assert (tmp_path / "fix/earlier/1/remind.py").exists() and not (tmp_path / "fix/remind.py").exists()
