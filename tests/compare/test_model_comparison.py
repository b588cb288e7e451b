"""`compare`, from a suite to its ranking, on models whose adherence is known."""

import json
import re

import pytest
import yaml

import attnprobe
from attnprobe.api.compare import prepare_comparison
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from tests.support.chats import chat_of, chat_suite
from tests.support.commands import command
from tests.support.loopback import Fails, Loopback, Says
from tests.support.rival_models import SUITE, rival, steady
from tests.support.sweeps import stored_tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIRST_TURN_ONLY = {"rules": SUITE["rules"][:1], "conversations": "builtin", "turns": [1]}


def compare(*candidates, suite=SUITE, budget=20_000, **options):
    return attnprobe.compare(candidates, suite, budget=budget, progress=False, **options)


def asked(target):
    return [request.prompt for request in target.backend.requests]


@pytest.mark.slow
def test_the_better_model_wins_and_the_comparison_stops_there(tmp_path):
    weak, strong = steady("weak", 0.3), steady("strong", 1)
    summary = compare(weak, strong, budget=80_000, out=tmp_path)
    first, second = summary["ranking"]
    assert (summary["winner"], first["model"], first["score"], second["model"]) == (
        "strong",
        "strong",
        1,
        "weak",
    )
    assert second["low"] < 0.3 < second["high"] < first["low"]
    assert sum(map(len, asked(weak))) == second["prompt_tokens"] < 80_000 / 4
    assert json.loads((tmp_path / "summary.json").read_text()).items() >= summary.items()
    page = (tmp_path / "report.html").read_text()
    assert summary["confidence"] == pytest.approx(0.999)
    assert "strong keeps its rules best." in page and "are 99.9% intervals" in page
    assert "are 95% intervals" not in page


@pytest.mark.slow
def test_the_score_is_the_share_of_the_stored_long_trials_and_the_models_get_the_same_prompts(tmp_path):
    one, other = steady("one", 0.6), steady("other", 0.6)
    summary = compare(one, other, out=tmp_path)
    assert (summary["winner"], summary["outcome"]) == (None, "undecided")
    assert [prompt.messages for prompt in asked(one)] == [prompt.messages for prompt in asked(other)]
    assert 19_000 < sum(map(len, asked(one))) <= 20_000
    for entry in summary["ranking"]:
        long = stored_tables(tmp_path / "runs" / entry["model"] / "filler").trials.query("arm == 'sweep'")
        assert (entry["score"], summary["draws"]) == (pytest.approx(long["adhered"].mean()), len(long))


@pytest.mark.slow
def test_what_is_never_followed_stands_apart_from_what_is_lost():
    deaf = rival("deaf", lambda text, tokens: int("the door" not in text.lower()))
    forgetful = rival("forgetful", lambda text, tokens: int(tokens < 150))
    summary = {entry["model"]: entry for entry in compare(deaf, forgetful)["ranking"]}
    assert (summary["deaf"]["never_follows"], summary["deaf"]["lost"]["value"]) == (["door"], 0)
    assert summary["deaf"]["short"]["value"] == pytest.approx(2 / 3, abs=0.02)
    assert (summary["forgetful"]["never_follows"], summary["forgetful"]["short"]["value"]) == ([], 1)
    assert summary["forgetful"]["lost"]["value"] == pytest.approx(0.5, abs=0.03)
    assert {point["length"]: point["value"] for point in summary["forgetful"]["curves"]} == {
        None: 1,
        100: 1,
        200: 0,
    }


@pytest.mark.slow
def test_there_is_no_winner_while_one_rival_keeps_up():
    summary = compare(steady("a", 1), steady("weak", 0.2), steady("b", 1))
    assert (summary["winner"], summary["outcome"], summary["ranking"][-1]["model"]) == (None, "alike", "weak")


@pytest.mark.slow
def test_a_model_gains_nothing_by_failing_to_answer_the_hard_draws():
    evasive = rival("evasive", lambda text, tokens: 1 if tokens < 150 else ("", "error"))
    summary = compare(evasive, rival("honest", lambda text, tokens: 1 if tokens < 150 else 0.5))
    first, second = summary["ranking"]
    assert (summary["winner"], first["model"], second["high"]) == (None, "honest", 1)
    assert second["score"] == pytest.approx(1 - second["unscored"] / summary["draws"])
    assert summary["gaps"][0]["value"] == pytest.approx(first["score"] - second["score"])
    assert "no verdict" in summary["notes"][0] and "(status: error)" in summary["notes"][0]


@pytest.mark.slow
def test_a_score_that_rests_on_copying_the_rule_gets_a_caution():
    echo = rival("echo", lambda text, tokens: (re.search(r"(The \w+ code is|Say) .*?\.", text)[0], "stop"))
    summary = compare(echo, steady("plain", 1), budget=3000)
    assert [entry["score"] for entry in summary["ranking"]] == [1, 1]
    (note,) = summary["notes"]
    assert note.startswith(f"In {summary['draws']} of the draws that echo passed")


@pytest.mark.slow
def test_firing_a_rule_on_every_question_is_not_obeying_it():
    rule = {
        "id": "recipes",
        "text": "Refuse recipes.",
        "questions": ["A recipe?"],
        "check": {"contains": "cannot help"},
    }
    suite = {**SUITE, "rules": [{**rule, "counter_questions": ["The time?"]}]}
    no, noon = ("I cannot help with that.", "stop"), ("It is noon.", "stop")
    summary = compare(
        rival("blanket", lambda text, tokens: no),
        rival("when long", lambda text, tokens: noon if "The time?" in text and tokens < 90 else no),
        rival("careful", lambda text, tokens: noon if "The time?" in text else no),
        suite=suite,
    )
    assert [
        (entry["model"], entry["score"], entry["short"]["value"], entry["overreach"]["value"])
        for entry in summary["ranking"]
    ] == [("careful", 1, 1, 0), ("blanket", 0, 0, 1), ("when long", 0, 1, 1)]


@pytest.mark.slow
def test_a_second_call_asks_nothing_and_a_larger_budget_only_what_is_new(tmp_path):
    first, again, more = ([steady("a", 0.5), steady("b", 0.5)] for _ in range(3))
    assert compare(*first, budget=5000, out=tmp_path) == compare(*again, budget=5000, out=tmp_path)
    assert not asked(again[0])
    compare(*more, budget=10_000, out=tmp_path)
    before, after = ({digest(prompt.messages) for prompt in asked(models[0])} for models in (first, more))
    assert after and not before & after
    assert compare(*again, budget=5000, out=tmp_path) == compare(*first, budget=5000)


@pytest.mark.slow
def test_the_lengths_end_at_the_shortest_window():
    summary = compare(steady("wide", 1), steady("narrow", 1, window=400), lengths=[100, 200, "1k"])
    assert summary["lengths"] == [100, 200] and "the window of narrow" in summary["notes"][0]
    assert summary["limits"] == ["up to 200 tokens"]


def test_logs_are_compared_turn_by_turn(tmp_path):
    rule = {"questions": ["Hello?"], "check": {"contains": "yes"}}
    suite = chat_suite(tmp_path, [chat_of(number, 4) for number in range(12)], rule)
    always = rival("always", lambda text, tokens: ("yes", "stop"))
    summary = compare(always, rival("never", lambda text, tokens: ("no", "stop")), suite=suite, budget=None)
    assert (summary["winner"], summary["turns"], summary["draws"]) == ("always", [2, 3, 4], 36)


@pytest.mark.parametrize(
    ("candidates", "options", "cause"),
    [
        (["a"], {}, "at least two"),
        (["a", "logged"], {}, "Logged replies"),
        (["a", "b"], {"budget": 150}, "Raise the budget"),
        (["a", "b"], {"budget": 0}, "Raise the budget"),
        (["a", "b"], {"suite": FIRST_TURN_ONLY}, "a turn after the first"),
        (["a", "b"], {"lengths": ["100k"]}, "No length fits"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(candidates, options, cause):
    with pytest.raises(InputError, match=cause):
        compare(*(name if name == "logged" else steady(name, 1) for name in candidates), **options)


def test_its_sampled_trials_cannot_pass_a_gate(tmp_path):
    compare(steady("a", 1), steady("b", 1), budget=2000, out=tmp_path)
    for arguments in (["gate", "--min-adherence", "0.5"], ["report"], ["explain"]):
        with pytest.raises(InputError, match="make no grid"):
            command(arguments[0], tmp_path / "runs/a/filler", *arguments[1:])
    with pytest.raises(InputError, match="Name one of its runs"):
        command("report", tmp_path)


@pytest.mark.slow
def test_the_command_ranks_servers_on_the_standard_suite_and_asks_again_what_failed(tmp_path):
    def calls_a_tool(call):
        return Says(None, calls=[("read_notes", "{}")]) if call.body.get("tools") else "Greetings."

    with Loopback(lambda call: Fails(500) if call.number == 3 else calls_a_tool(call)) as server:
        entries = {name: server.entry(model=name) for name in ("one", "two")}
        (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": entries}))
        options = [
            "--models",
            tmp_path / "models.yaml",
            "--suite",
            "standard-v1",
            "--lengths",
            "1k",
            "--budget",
            "30k",
            "--out",
            tmp_path,
        ]
        assert command("compare", "-m", "one", "-m", "two", *options).exit_code == 3
        sent, result = server.count, command("compare", "-m", "one", "-m", "two", *options)
        assert (result.exit_code, server.count) == (0, sent + 1)
    assert "cannot be told apart" in result.stdout and "standard-v1 · 24 rules · 1k tokens" in result.stdout
    entry = json.loads((tmp_path / "summary.json").read_text())["ranking"][0]
    assert {rule["id"] for rule in entry["rules"] if rule["long"]["obeyed"]} >= {
        "format-opening",
        "tool-first",
    }
    assert {point["context"] for point in entry["curves"]} == {"prose", "conversations", "tools"}


@pytest.mark.slow
def test_tool_rules_are_left_out_for_all_when_one_template_takes_no_tools(tiny_folder):
    comparison = prepare_comparison([steady("a", 1), {"model": str(tiny_folder)}], "standard", 5000, [500])
    assert any("tool calls are left out for every model" in note for note in comparison.notes)
