"""The search works on a rule where it fails, even if that is not in a long prompt."""

import pytest

import attnprobe
from tests.support.commands import command
from tests.support.fixable_models import (
    AHOY,
    FORMAT,
    model,
    pirate,
    suite_of,
    swept_and_fixed,
)


@pytest.mark.slow
def test_a_rule_that_fails_only_at_the_first_turn_is_worked_on_there(tmp_path):
    suite = {
        "conversations": {"builtin": True, "calls": False},
        "turns": [1, 3],
        "rules": [{**FORMAT, "questions": []}],
    }
    target = pirate(lambda seen: AHOY in seen.system and (seen.turn > 1 or seen.reminded()))
    (rule,) = swept_and_fixed(tmp_path, suite, target)["rules"]
    assert (rule["outcome"], rule["candidate"], rule["before"]) == ("fixed", "remind", 0)


@pytest.mark.slow
def test_a_rule_that_is_often_broken_everywhere_does_not_hold_and_a_file_is_tried_on_it(tmp_path):
    questions = ["Is it raining?", "Is it late?", "Is it far?"]

    def reply(seen):
        obeys = AHOY in seen.system and ("an inn" in seen.system or "far" not in seen.last)
        return "Ahoy! Yes." if obeys else "Yes."

    target = model(reply)
    suite = suite_of({**FORMAT, "questions": questions}, lengths=[120], repeats=24)
    (rule,) = swept_and_fixed(tmp_path / "run", suite, target)["rules"]
    assert "Fails on one question" in command("report", tmp_path / "run", "--figures", 0).stdout
    assert (rule["outcome"], rule["holds"]) == ("no fix found", False)

    (mine := tmp_path / "mine.md").write_text("You work at an inn.")
    (rule,) = attnprobe.fix(tmp_path / "run", target, prompts=[mine], progress=False)["rules"]
    assert (rule["outcome"], rule["candidate"], rule["after"]) == ("fixed", "try mine.md", 1)
