"""A rule that fires where it should not, against scripted servers."""

import pytest

import attnprobe
from attnprobe_harness.errors import InputError
from tests.support.chats import chat_of, chat_suite
from tests.support.commands import command
from tests.support.loopback import Says
from tests.support.sweeps import small

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RULE = {
    "questions": ["A recipe, please."],
    "counter_questions": ["When is breakfast?", "Can I park?"],
    "check": {"starts_with": "Sorry"},
}


@pytest.mark.parametrize("in_chats", [False, True])
@pytest.mark.parametrize(
    ("refused", "share", "code"),
    [(["recipe"], 0, 0), (["recipe", "breakfast"], 0.5, 1), (["recipe", "?"], 1, 1)],
)
@pytest.mark.slow
def test_overreach_stands_beside_adherence_and_is_gated(server, tmp_path, in_chats, refused, share, code):
    server.script = lambda call: "Sorry." if any(word in call.texts[-1] for word in refused) else "Gladly."
    suite = chat_suite(tmp_path, [chat_of(0, 3)], RULE, turns=[3]) if in_chats else small(RULE)
    server.run(suite, out=tmp_path / "run")
    (rule,) = attnprobe.report(tmp_path / "run", scorer="check")["rules"]
    assert (rule["adherence"]["value"], rule["overreach"]["value"]) == (1, share)
    assert ("overreach" in [flag["kind"] for flag in rule["flags"]]) == (share > 0.5)
    assert command("gate", tmp_path / "run", "--max-overreach", "0.2", "--no-strict").exit_code == code


def test_counter_questions_with_no_verdict_leave_the_gate_undecided(server, tmp_path):
    server.script = lambda call: "Sorry." if "recipe" in call.texts[-1] else Says(None, "content_filter")
    server.run(small(RULE), out=tmp_path)
    assert command("gate", tmp_path, "--max-overreach", "0.2").exit_code == 3


def test_a_limit_with_nothing_to_limit_is_refused(server, tmp_path):
    server.run(small(), out=tmp_path)
    with pytest.raises(InputError, match="no rule has any"):
        command("gate", tmp_path, "--max-overreach", "0.2")
