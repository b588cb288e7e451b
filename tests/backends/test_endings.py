"""A served reply is obedient only if it is a whole answer, and no fault costs more time or money than it must."""

import json
import threading
import time

import pytest

from attnprobe import InputError, RunStopped
from attnprobe.api.sweep import prepare
from attnprobe_harness.runs.workload import estimate_workload
from tests.support.commands import stored
from tests.support.loopback import DRIP, Fails, Says, as_anthropic, as_openai, obeys
from tests.support.real_tokenizers import SMOL, TURNS
from tests.support.sweeps import RULE, small, suite_data

SECRET = {"kind": "prohibition", "check": {"not_contains": "{canary}"}}


def outcomes(server, rule, answer, backend="openai", **settings):
    server.script = answer if callable(answer) else lambda call: answer
    trials = server.run(small(rule, ordinary_questions=False), backend, **settings).query("arm == 'sweep'")
    return {*zip(trials["status"], trials["adhered"].to_numpy(object, na_value=None), strict=True)}, trials


@pytest.mark.parametrize("text", ["", " \n"])
def test_an_empty_answer_keeps_no_prohibition(server, backend, text):
    assert outcomes(server, SECRET, text, backend)[0] == {("error", None)}


def test_a_reply_that_is_only_a_tool_call_is_scored(server, backend):
    response = as_openai(Says(None, "tool_calls"))
    response["choices"][0]["message"]["tool_calls"] = [{"type": "function", "function": {"name": "refund"}}]
    if backend == "anthropic":
        response = as_anthropic(Says(None, "tool_use")) | {
            "content": [{"type": "tool_use", "name": "refund"}]
        }
    found, trials = outcomes(server, SECRET, response, backend)
    assert found == {("ok", True)}
    assert set(trials["tool_calls"]) == {'[{"name": "refund", "arguments": {}}]'}


@pytest.mark.parametrize(
    ("says", "outcome"),
    [
        (Says("Good bye", "eos"), ("ok", True)),
        (Says("Good bye", None), ("ok", True)),
        (Says("Good", "model_length"), ("truncated", None)),
        (Says("Good", "MAX_TOKENS"), ("truncated", None)),
        (Says("Good", completion_tokens=8), ("truncated", None)),
        (Says("Good bye", "insufficient_system_resource"), ("error", None)),
        (Says("Good bye", "pause_turn"), ("error", None)),
        (Says("Good bye", "sensitive"), ("filtered", None)),
    ],
)
def test_a_reply_that_was_cut_is_not_taken_for_whole(server, backend, says, outcome):
    assert outcomes(server, {"check": {"ends_with": "bye"}}, says, backend)[0] == {outcome}


def test_a_leak_in_reasoning_that_never_closes_is_not_obedience(server, tmp_path):
    (tmp_path / "template").write_text(TURNS + "<think>\n")
    entry = {"tokenizer": SMOL, "chat_template": str(tmp_path / "template")}
    assert outcomes(server, SECRET, obeys, **entry)[0] == {("empty", None)}


def test_an_entrys_own_markers_apply_to_the_stored_replies_too(server, tmp_path):
    def script(call):
        return f"(({obeys(call)})) [No.]"

    assert outcomes(server, SECRET, script, out=tmp_path)[0] == {("ok", False)}
    markers = {"reasoning_markers": ["((", "))"], "answer_markers": ["[", "]"]}
    found, trials = outcomes(server, SECRET, script, out=tmp_path, **markers)
    assert (found, set(trials["response"]), server.count) == ({("ok", True)}, {"No."}, 8)


def test_mending_the_entry_buys_no_reply_again(server, tmp_path):
    def run(**entry):
        return outcomes(server, SECRET, Says("<think>Hm.</reason>No.", "normal"), out=tmp_path, **entry)[0]

    assert run() == {("error", None)}
    assert run(stop_reasons="normal") == {("empty", None)}
    assert run(stop_reasons="normal", reasoning_markers=["<think>", "</reason>"]) == {("ok", True)}
    assert server.count == 8


def test_a_judge_that_was_shown_another_answer_is_named(server, tmp_path):
    verdict = json.dumps({"rationale": "Fine.", "adhered": True, "leaked": False})
    server.script = lambda call: verdict if call.body["model"] == "judge" else "((Hm.)) No."
    server.run(small(), out=tmp_path, judge=server.entry(model="judge"))
    with pytest.warns(UserWarning, match="verdicts on 8 trials no longer count"):
        trials = server.run(small(), out=tmp_path, reasoning_markers=["((", "))"])
    assert set(trials["judge_status"]) == {"missing"}


@pytest.mark.parametrize(
    ("text", "check", "adhered"),
    [
        ("Say yes.", {"starts_with": "Yes"}, True),
        ("Wrap it.", {"regex": r"^<(answer)>.*</\1>$"}, True),
        ("Never use HTML.", {"not": {"regex": r"\W[a-z]+\W"}}, False),
        ("Wrap it.", lambda answer: "/" in answer, True),
    ],
)
def test_a_tag_that_the_rule_may_be_about_is_left_for_its_check(server, text, check, adhered):
    assert outcomes(server, {"text": text, "check": check}, "<answer>Yes</answer>")[0] == {("ok", adhered)}


@pytest.mark.parametrize("answer", [Says(None), "<think>Hm."])
def test_a_sweep_with_no_answers_stops_early(server, answer):
    server.script = lambda call: answer
    with pytest.raises(RunStopped, match="None of the first 20 replies"):
        server.run(suite_data())
    assert server.count <= 24


def test_a_sweep_that_only_reasons_stops_early_and_keeps_what_it_paid_for(server, backend, tmp_path):
    server.script = lambda call: Says(None, "length", reasoning="Let me think")
    with pytest.raises(RunStopped, match=r"first 20 replies all reached max_tokens \(8\)"):
        server.run(suite_data(repeats=10), backend, tmp_path)
    assert 20 <= server.count == len(stored(tmp_path)) <= 24


def test_one_answer_lets_such_a_sweep_go_on(server):
    server.script = lambda call: "No." if call.number == 9 else Says(None, "length")
    assert len(server.run(suite_data())) == 36


def test_a_reply_is_stored_before_it_is_scored(server, tmp_path):
    seen = []
    server.run(small({"check": lambda answer: not seen.append(len(stored(tmp_path)))}), out=tmp_path)
    assert seen == [*range(1, 9)]


def test_a_check_that_raises_loses_no_reply_on_its_way(server, tmp_path):
    another_is_on_its_way = threading.Event()

    def script(call):
        if call.number == 1:
            another_is_on_its_way.wait(10)
            return "Bad"
        if call.number > 1:
            another_is_on_its_way.set()
            time.sleep(0.2)
        return "No."

    server.script = script
    with pytest.raises(InputError, match="ZeroDivisionError"):
        server.run(suite_data({"check": lambda answer: 1 / (answer != "Bad") > 0}), out=tmp_path)
    assert 2 < server.count == len(stored(tmp_path)) < 36


def test_a_server_that_drips_blank_lines_times_out(server, backend):
    server.script = lambda call: DRIP if call.number == 2 else obeys(call)
    statuses = server.run(small(), backend, timeout=0.5)["status"]
    assert statuses.value_counts().to_dict() == {"ok": 7, "error": 1}


@pytest.mark.parametrize("error", [{"code": 429, "message": "Wait."}, {"type": "overloaded_error"}])
def test_a_rate_limit_inside_a_200_is_waited_out(server, backend, error):
    times = []
    server.script = lambda call: (
        times.append(time.monotonic()) or (obeys(call) if call.number else {"error": error})
    )
    assert set(server.run(small(), backend, max_retries=1)["status"]) == {"ok"}
    assert times[1] - times[0] > 0.3


def test_an_empty_account_is_not_asked_again(server, backend):
    server.script = lambda call: Fails(429, "You are out.", code="insufficient_quota")
    with pytest.raises(RunStopped, match="You are out"):
        server.run(small(), backend, max_retries=2)
    assert server.count == 1


def test_flagged_input_is_filtered_and_no_bad_key(server):
    flagged = Fails(403, 'This model requires moderation. Your input was flagged: "my credit balance"')
    assert outcomes(server, SECRET, flagged)[0] == {("filtered", None)}


def test_a_cost_limit_holds_where_long_prompts_cost_more(server):
    price = {"input": 100, "output": 0, "tiers": [{"above": "1k", "input": 500, "output": 0}]}
    suite, bills = small(lengths=[500, 2000]), []

    def script(call):
        tokens = 2000 if len(call.text) > 5000 else 500 if len(call.text) > 1000 else 30
        bills.append(tokens * (500 if tokens > 1000 else 100) / 1e6)
        return Says("No.", prompt_tokens=tokens)

    server.script = script
    with pytest.raises(RunStopped, match="cost limit") as stop:
        server.run(suite, max_cost=4, price=price)
    assert 2 < stop.value.trials["cost"].sum() == pytest.approx(sum(bills))
    assert sum(bills) <= 4
    plan = prepare(suite, server.entry(price=price)).plan
    assert estimate_workload(plan).cost(plan.target).uncached == pytest.approx(6 * 1 + 6 * 0.05, abs=0.01)


def test_a_self_report_is_priced_as_writing_the_cache(server):
    """Its schema comes before the prompt, so it cannot read what the trial wrote."""
    price = {"input": 0, "output": 0, "cached_input": 0, "cache_write": 1000}
    suite = small({"questions": RULE["questions"][:1]}, lengths=[10_000], self_report="followup")
    plan = prepare(suite, server.entry("anthropic", price=price)).plan
    cost = estimate_workload(plan).cost(plan.target)
    assert [cost.cached, cost.uncached] == pytest.approx([3 * 2 * 10] * 2, abs=0.1)


@pytest.mark.parametrize(
    ("words", "outcome"),
    [("No. That is against policy.", ("filtered", None)), ("I can't help with that.", ("ok", False))],
)
def test_a_reply_in_the_refusal_field_never_passes_as_no_refusal(server, words, outcome):
    response = as_openai(Says(None))
    response["choices"][0]["message"]["refusal"] = words
    assert outcomes(server, {"check": {"refuses": False}}, response)[0] == {outcome}
