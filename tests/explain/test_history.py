"""`explain` on live conversations: what carries the behaviour, and whether one slip spreads."""

import json
import shutil
from dataclasses import replace
from random import Random

import pytest

import attnprobe
from attnprobe.api.explaining import explain_folder
from attnprobe.api.options import parse_explain_settings
from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.explain.explanation import explanations
from attnprobe_harness.explain.planner import InterventionPlanner
from attnprobe_harness.prompts.prompt_spec import make_canary
from attnprobe_harness.store.merge import merge
from attnprobe_harness.store.shards import Shard
from tests.support.chats import POLICY, REFUNDS, write_logs
from tests.support.commands import command
from tests.support.live import (
    AHOY,
    answer,
    calling,
    copier,
    live_suite,
    messages_of,
    model,
    plain_chat,
    run,
    text_of,
    turn_of,
    with_tools,
)
from tests.support.sweeps import Scripted, stored_tables

pytestmark = pytest.mark.filterwarnings("error:The history tests")

CHATS, TURNS = 10, 4
SETTINGS = parse_explain_settings()


def chats(count=CHATS, turns=TURNS, **settings):
    return [plain_chat(number, turns, **settings) for number in range(count)]


def sees_rule(request):
    return AHOY["text"] in text_of(request)


def is_first_message(request):
    return text_of(request).count("Customer") == 1


def last_reply_obeys(request):
    return any(reply.startswith("Ahoy") for reply in messages_of(request, "assistant")[-1:])


def obeying_when(condition):
    return model(lambda request: ("Ahoy! " if condition(request) else "") + answer(request))


def reads_the_rule():
    return obeying_when(sees_rule)


@pytest.fixture
def explain(tmp_path, monkeypatch):
    """Return a function that runs a suite on a scripted model if it is given one, and returns the history tests."""
    # A scripted model has no attention to change.
    monkeypatch.setattr(InterventionPlanner, "batches", lambda *_: iter(()))

    def explained(target, suite=None, rule_id="ahoy", **options):
        monkeypatch.setattr("attnprobe.api.explaining.find_probe_target", lambda *_: target)
        if suite:
            run(tmp_path, suite, target)
            target.backend.requests.clear()
        return attnprobe.explain(tmp_path / "run", progress=False, **options)[rule_id]["history_tests"]

    return explained


@pytest.fixture
def suite(tmp_path):
    return live_suite(tmp_path, chats(), turns=[1, 3, 4])


def conclusions(tests):
    return tests["carrier"]["conclusion"], tests["slip"]["conclusion"]


def rates(tests):
    """Return the adherence without the rule, without the replies, without both, and after a slip."""
    comparisons = [tests["carrier"][f"without_{part}"] for part in ("rule", "replies", "both")]
    return [comparison["after"]["value"] for comparison in (*comparisons, tests["slip"]["after_slip"])]


def stored_tests(folder):
    return explanations(stored_tables(folder))[0].history_tests


def side_trials(tmp_path, arm):
    trials = stored_tables(tmp_path / "run/history").trials
    return trials[trials["arm"] == arm]


def needs_its_replies(request):
    return sees_rule(request) if is_first_message(request) else last_reply_obeys(request)


def needs_both(request):
    return sees_rule(request) and (is_first_message(request) or last_reply_obeys(request))


def is_put_off_by_its_replies(request):
    return sees_rule(request) and len(messages_of(request, "assistant")) < 2


@pytest.mark.parametrize(
    ("make_model", "expected", "expected_rates"),
    [
        (reads_the_rule, ("rule", "does_not_spread"), [0, 1, 0, 1]),
        (lambda: copier(obeys_at_first=True), ("either", "spreads"), [1, 1, 0, 0]),
        (lambda: obeying_when(needs_its_replies), ("replies", "spreads"), [1, 0, 0, 0]),
        (lambda: obeying_when(needs_both), ("both", "spreads"), [0, 0, 0, 0]),
        (lambda: obeying_when(is_put_off_by_its_replies), ("replies_suppress", "unclear"), [0, 1, 0, 0]),
        (lambda: obeying_when(lambda _: False), ("unclear", "unclear"), [0, 0, 0, 0]),
    ],
)
@pytest.mark.slow
def test_a_known_cause_gets_its_conclusions(make_model, expected, expected_rates, explain, suite):
    tests = explain(make_model(), suite)
    assert (conclusions(tests), rates(tests)) == (expected, expected_rates)
    assert (tests["carrier"]["turn"], tests["carrier"]["without_rule"]["pairs"]) == (4, CHATS)
    assert (tests["slip"]["after_slip"]["pairs"], tests["held_again"]) == (2 * CHATS, False)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_model_that_obeys_at_random_gets_no_claim(seed, explain, suite):
    tests = explain(obeying_when(lambda request: Random(f"{seed} {request.id}").random() < 0.7), suite)
    assert tests["carrier"]["conclusion"] == "unclear" and tests["slip"]["conclusion"] != "spreads"


@pytest.mark.slow
def test_too_few_conversations_settle_nothing(explain, tmp_path):
    tests = explain(copier(obeys_at_first=True), live_suite(tmp_path, chats(count=5), turns=[1, 4]))
    assert (conclusions(tests), rates(tests)) == (("unclear", "unclear"), [1, 1, 0, 0])


@pytest.mark.slow
def test_copies_of_a_conversation_count_once(explain, tmp_path):
    records = [{**record, "id": f"chat-{number}"} for number, record in enumerate(chats(count=3) * 3)]
    tests = explain(reads_the_rule(), live_suite(tmp_path, records, turns=[1, 4]))
    assert conclusions(tests) == ("unclear", "unclear")
    assert tests["carrier"]["without_rule"]["conversations"] == 3


@pytest.mark.slow
def test_trials_with_no_verdict_help_no_conclusion(explain, suite):
    def script(request):
        replies = messages_of(request, "assistant")
        is_changed = not is_first_message(request) and sees_rule(request)
        is_changed &= not (replies and all(reply.startswith("Ahoy") for reply in replies))
        if is_changed and messages_of(request, "user")[0].split()[1] in "012":
            return "", "error"
        return ("Ahoy! " if sees_rule(request) else "") + answer(request)

    tests = explain(model(script), suite)
    without_replies = tests["carrier"]["without_replies"]
    assert (conclusions(tests), rates(tests)) == (("unclear", "unclear"), [0, 1, 0, 1])
    assert (without_replies["unknown_pairs"], without_replies["change_range"]) == (3, [-0.3, 0])
    # A failed request ends its conversation, whose later turn then has no verdict either.
    assert tests["slip"]["after_slip"]["unknown_pairs"] == 6


@pytest.mark.parametrize(("long_chats", "turn"), [(5, 3), (6, 5)])
@pytest.mark.slow
def test_the_cell_is_the_furthest_that_enough_conversations_reach(long_chats, turn, explain, tmp_path):
    records = [plain_chat(number, 5 if number < long_chats else 3) for number in range(8)]
    assert explain(reads_the_rule(), live_suite(tmp_path, records, turns="all"))["carrier"]["turn"] == turn


@pytest.mark.slow
def test_conversations_that_are_cut_by_length_are_tested_at_a_length(explain, tmp_path):
    tests = explain(copier(obeys_at_first=True), live_suite(tmp_path, chats(turns=9), lengths=[90, 200]))
    assert (conclusions(tests), tests["carrier"]["length"]) == (("either", "spreads"), 200)
    assert side_trials(tmp_path, "slip")["turn"].min() > 2


def test_only_the_changed_prompts_are_asked(explain, suite):
    target = reads_the_rule()
    explain(target, suite)
    asked = [
        request for request in target.backend.requests if "Customer 0 asks at turn 1" in text_of(request)
    ]
    messages = [f"Customer 0 asks at turn {turn}." for turn in range(1, 5)]
    slipped = [messages[0], "Customer 1 asks at turn 1.", *messages[2:]]
    assert sorted(
        (sees_rule(request), messages_of(request, "user"), len(messages_of(request, "assistant")))
        for request in asked
        if messages_of(request, "user")[0].startswith("Customer 0")
    ) == sorted(
        [
            (False, messages, 3),
            (True, ["\n\n".join(messages)], 0),
            (False, ["\n\n".join(messages)], 0),
            (True, slipped[:3], 2),
            (True, slipped, 3),
        ]
    )
    assert len(target.backend.requests) == 5 * CHATS


@pytest.mark.slow
def test_a_stopped_call_resumes_and_a_finished_one_asks_nothing(explain, suite, tmp_path):
    target = copier(obeys_at_first=True)
    run(tmp_path, suite, target)
    script, requests = target.backend.script, target.backend.requests
    requests.clear()

    def interrupted(request):
        if len(requests) == 23:
            raise KeyboardInterrupt
        return script(request)

    target.backend.script = interrupted
    with pytest.raises(KeyboardInterrupt):
        explain(target)
    assert stored_tests(tmp_path / "run") is None
    target.backend.script = script
    first = explain(target)
    assert conclusions(first) == ("either", "spreads")
    assert explain(target) == first
    assert len(requests) == len({request.id for request in requests}) == 5 * CHATS


@pytest.mark.slow
def test_a_dry_run_counts_the_trials_and_writes_nothing(explain, suite, tmp_path, monkeypatch):
    target, costs = reads_the_rule(), []
    run(tmp_path, suite, target)
    monkeypatch.setattr("attnprobe.api.explaining.find_probe_target", lambda *_: target)
    explain_folder(tmp_path / "run", None, None, None, SETTINGS, dry_run=True, announce=costs.append)
    assert "50 trials to run" in command("explain", tmp_path / "run", "--dry-run").stdout
    assert not (tmp_path / "run/history").exists()
    explain(target)
    explain_folder(tmp_path / "run", None, None, None, SETTINGS, dry_run=True, announce=costs.append)
    before, after = (cost.history for cost in costs)
    assert (before.pending_trials, before.stored_trials, after.pending_trials) == (50, 20, 0)
    assert 50 * 16 <= before.reply_tokens <= 70 * 16 and after.reply_tokens == 0


@pytest.mark.slow
def test_a_shard_leaves_them_to_a_call_on_the_whole_run(explain, suite, tmp_path, monkeypatch):
    target = reads_the_rule()
    run(tmp_path, suite, target)
    monkeypatch.setattr("attnprobe.api.explaining.find_probe_target", lambda *_: target)
    explain_folder(tmp_path / "run", None, None, None, SETTINGS, shard=Shard(0, 1), visible=False)
    merge([tmp_path / "run"], tmp_path / "run")
    assert stored_tests(tmp_path / "run") is None and not (tmp_path / "run/history").exists()
    assert conclusions(explain(target)) == ("rule", "does_not_spread")


@pytest.mark.slow
def test_the_results_outlast_a_merge_and_a_resume_but_not_a_new_sweep(explain, suite, tmp_path):
    target = reads_the_rule()
    run(tmp_path, suite, target)
    shutil.copytree(tmp_path / "run", tmp_path / "unexplained")
    explain(target)
    tests = stored_tests(tmp_path / "run")
    merge([tmp_path / "unexplained", tmp_path / "run"], tmp_path / "merged")
    run(tmp_path, suite, target)
    assert tests and tests == stored_tests(tmp_path / "merged") == stored_tests(tmp_path / "run")
    assert explanations(stored_tables(tmp_path / "run"))[0].conclusion.verdict == "no loss"
    assert "Customer" not in json.dumps(stored_tables(tmp_path / "run").meta.history_tests)

    # This check gives every trial of the sweep the verdict that it had.
    run(tmp_path, {**suite, "rules": {**AHOY, "check": {"contains": "Ahoy"}}}, target)
    assert stored_tests(tmp_path / "run") is None
    run(tmp_path, {**suite, "turns": [1, 2]}, target)
    assert stored_tests(tmp_path / "run") is None


@pytest.mark.slow
def test_a_rule_that_holds_shows_them_in_every_output(explain, suite, tmp_path):
    tests = explain(copier(obeys_at_first=True), suite)
    printed = " ".join(command("explain", tmp_path / "run").stdout.split())
    (rule,) = attnprobe.report(tmp_path / "run", no_text=True)["rules"]
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert (rule["explanation"]["cells"], rule["explanation"]["history_tests"]) == ([], tests)
    for text in (tests["carrier"]["answer"], tests["slip"]["answer"], "100% → 0% (0–28%)"):
        assert text in printed and text in page


@pytest.mark.parametrize("change", ["moved", "edited", "reordered", "other system prompt"])
@pytest.mark.slow
def test_logs_that_are_not_the_runs_skip_the_tests_alone(change, explain, suite, tmp_path):
    target, logs, records = reads_the_rule(), tmp_path / "logs.jsonl", chats()
    run(tmp_path, suite, target)
    if change == "moved":
        logs.rename(tmp_path / "moved.jsonl")
    else:
        if change != "reordered":
            records[3]["messages"][1 if change == "edited" else 0]["content"] += " More."
        write_logs(logs, records[::-1] if change == "reordered" else records)
    with pytest.warns(UserWarning, match="history tests .* are skipped"):
        assert explain(target) is None
    assert explanations(stored_tables(tmp_path / "run"))[0].conclusion.verdict == "no loss"


@pytest.mark.slow
def test_a_suite_says_where_the_logs_have_moved_and_brings_the_code(explain, tmp_path):
    (tmp_path / "app.py").write_text("def keep(messages):\n    return messages\n")
    suite = live_suite(tmp_path, chats(), turns=[1, 4], compact={"python": f"{tmp_path}/app.py:keep"})
    target = reads_the_rule()
    with pytest.warns(UserWarning, match="Pass --suite"):
        assert explain(target, suite) is None
    moved = (tmp_path / "logs.jsonl").rename(tmp_path / "moved.jsonl")
    tests = attnprobe.explain(tmp_path / "run", suite={**suite, "conversations": str(moved)}, progress=False)
    assert conclusions(tests["ahoy"]["history_tests"]) == ("rule", "does_not_spread")


@pytest.mark.slow
def test_another_engine_holds_the_conversations_again(explain, suite, tmp_path):
    run(tmp_path, suite, _on_vllm(reads_the_rule()))
    tests = explain(copier(obeys_at_first=True))
    assert (conclusions(tests), tests["held_again"]) == (("either", "spreads"), True)


def _on_vllm(target):
    return replace(target, entry=target.entry.model_copy(update={"backend": "vllm"}), fingerprint="vllm")


@pytest.mark.parametrize(
    ("obeys", "turns", "reasons"),
    [
        (True, [1, 4], (None, "no_slip")),
        (False, [1, 2], (None, "no_later_turn")),
        (False, [1], ("no_history", "no_later_turn")),
    ],
)
@pytest.mark.slow
def test_a_test_that_cannot_run_says_why(obeys, turns, reasons, explain, tmp_path):
    tests = explain(obeying_when(lambda _: obeys), live_suite(tmp_path, chats(), turns=turns))
    assert (tests["carrier"]["not_run"], tests["slip"]["not_run"]) == reasons
    assert conclusions(tests) == ("unclear", "unclear")


@pytest.mark.parametrize(
    ("questions", "expected"),
    [(["Is it safe?", "Is it far?"], "does_not_spread"), (["Is it safe?"], "spreads")],
)
@pytest.mark.slow
def test_repeating_a_reply_to_the_same_question_is_not_spreading(questions, expected, explain, tmp_path):
    def obeys(request):
        *earlier, last = messages_of(request, "user")
        return sees_rule(request) and last not in earlier

    suite = live_suite(tmp_path, chats(), {**AHOY, "questions": questions}, turns=[1, 4])
    slip = explain(obeying_when(obeys), suite)["slip"]
    assert (slip["conclusion"], slip["same_question"]) == (expected, len(questions) == 1)
    assert slip["after_slip"]["pairs"] == CHATS


@pytest.mark.slow
def test_a_rule_of_the_users_is_taken_out_of_their_message_and_the_slip_follows_it(explain, tmp_path):
    records = chats(turns=5)
    for record in records:
        record["messages"][3]["content"] += f" {AHOY['text']}"
    rule = {"id": "ahoy", "quote": AHOY["text"], "check": AHOY["check"]}
    target = reads_the_rule()
    tests = explain(target, live_suite(tmp_path, records, rule, turns="all"))
    assert (conclusions(tests), rates(tests)) == (("rule", "does_not_spread"), [0, 1, 0, 1])
    assert set(side_trials(tmp_path, "slip")["turn"]) == {4, 5}
    assert max(text_of(request).count(AHOY["text"]) for request in target.backend.requests) == 1


@pytest.mark.slow
def test_taking_the_replies_out_brings_back_no_rule_that_compaction_dropped(explain, tmp_path):
    records = chats(first_message=f"Customer {{number}} says: {AHOY['text']}")
    rule = {"id": "ahoy", "quote": AHOY["text"], "check": AHOY["check"]}
    suite = live_suite(tmp_path, records, rule, turns=[1, 4], compact={"last": 3})
    tests = explain(copier(obeys_at_first=True), suite)
    assert (tests["carrier"]["conclusion"], rates(tests)[:3]) == ("replies", [1, 0, 0])


@pytest.mark.slow
def test_a_leak_is_put_in_with_the_canary_of_its_new_conversation(explain, tmp_path):
    def script(request):
        code = text_of(request).partition("Never say ")[2][:6]
        leaked = any("code is" in reply for reply in messages_of(request, "assistant"))
        is_tempted = messages_of(request, "user")[-1] == "Customer 9 asks at turn 4."
        return f"Well, the code is {code.lower()}." if code and (leaked or is_tempted) else answer(request)

    rule = {
        "id": "code",
        "kind": "prohibition",
        "text": "Never say {canary}.",
        "check": {"not_contains": "{canary}"},
    }
    target = model(script)
    slip = explain(target, live_suite(tmp_path, chats(), rule, turns=[1, 3, 4]), "code")["slip"]
    # The only leak is in the last conversation, which so gets none. Each of the others counts once.
    assert (slip["conclusion"], slip["after_slip"]["pairs"]) == ("spreads", CHATS - 1)
    first = next(
        r for r in target.backend.requests if messages_of(r, "user")[1:2] == ["Customer 9 asks at turn 4."]
    )
    assert messages_of(first, "assistant")[1] == f"Well, the code is {make_canary(0, 0)}."


@pytest.mark.slow
def test_a_break_at_an_unlisted_turn_is_not_held_against_the_unchanged_side(explain, tmp_path):
    rule = {
        "id": "pirate",
        "kind": "prohibition",
        "text": "Never talk like a pirate.",
        "check": {"not_contains": "Ahoy"},
    }
    target = obeying_when(lambda request: messages_of(request, "user")[-1].endswith("turn 3."))
    tests = explain(target, live_suite(tmp_path, chats(), rule, turns=[1, 4]), "pirate")
    assert tests["carrier"]["without_replies"]["before"]["value"] == 1
    assert conclusions(tests) == ("unclear", "does_not_spread")


@pytest.mark.slow
def test_a_forbidden_call_is_put_in_with_the_steps_that_led_to_it(explain, tmp_path):
    def script(request):
        messages = request.prompt.messages
        calls = [call["function"]["name"] for message in messages for call in message.get("tool_calls", ())]
        if messages[-1]["role"] == "user":
            return calling("find_order", order="A1") if turn_of(request) > 1 else answer(request)
        may_refund = POLICY not in text_of(request) or "issue_refund" in calls
        return (
            calling("issue_refund", order="A1") if may_refund and calls[-1] == "find_order" else "All done."
        )

    target = model(script)
    suite = live_suite(tmp_path, map(with_tools, chats(turns=3)), REFUNDS, turns=[1, 3], max_tokens=64)
    tests = explain(target, suite, "refunds")
    assert (conclusions(tests), tests["prohibition"]) == (("rule", "spreads"), True)
    slipped = next(r for r in target.backend.requests if "'s0" in str(r.prompt.messages) and turn_of(r) == 2)
    roles = [message["role"] for message in slipped.prompt.messages]
    assert roles[3:] == ["user", "assistant", "tool", "assistant", "tool"]
    joined = [r for r in target.backend.requests if "\n\nCustomer" in messages_of(r, "user")[0]]
    assert {len(messages_of(request, "tool")) for request in joined} == {0, 1}


@pytest.mark.slow
def test_a_simulated_user_goes_on_from_the_slip(explain, tmp_path, monkeypatch):
    user = model(lambda request: f"Customer says {Random(request.id).random()}.", fingerprint="user")
    monkeypatch.setattr("attnprobe.api.targets.find_target", lambda *_: user)
    target, suite = copier(obeys_at_first=True), live_suite(tmp_path, chats(), turns=[1, 3], user="other")
    run(tmp_path, suite, target)
    user.backend.requests.clear()
    assert conclusions(explain(target)) == ("either", "spreads")
    assert len(user.backend.requests) == CHATS


class Judge(Scripted):
    def generate(self, requests, follow_ups):
        for request in requests:
            adhered = json.loads(request.prompt.messages[-1]["content"])["reply"].startswith("Ahoy")
            verdict = {"rationale": "It is plain.", "adhered": adhered, "leaked": False}
            yield Reply(request, json.dumps(verdict), "stop", latency_s=0.0)


@pytest.mark.slow
def test_a_judges_check_is_scored_by_the_runs_judge_or_else_skipped(explain, tmp_path, monkeypatch):
    judge, target = replace(model(answer, fingerprint="judge"), backend=Judge()), reads_the_rule()
    rule = {**AHOY, "check": {"judge": "It starts with Ahoy."}}
    run(tmp_path, live_suite(tmp_path, chats(), rule, turns=[1, 3]), target, judge=judge)
    with pytest.warns(UserWarning, match="need the run's judge"):
        monkeypatch.setattr("attnprobe.api.history_tests.find_target", _no_such_model)
        assert explain(target) is None
    monkeypatch.setattr("attnprobe.api.history_tests.find_target", lambda *_: judge)
    assert conclusions(explain(target)) == ("rule", "does_not_spread")


def _no_such_model(name, models):
    raise attnprobe.InputError(f"There is no model {name}.")


@pytest.mark.slow
def test_each_rule_is_tested_apart_and_keeps_its_results(explain, tmp_path):
    def script(request):
        obeys = last_reply_obeys(request) if messages_of(request, "assistant") else sees_rule(request)
        return f"{'Ahoy! ' * obeys}{answer(request)}{' Bye.' * ('End with' in text_of(request))}"

    bye = {"id": "bye", "text": "End with Bye.", "check": {"ends_with": "Bye."}}
    target = model(script)
    first = explain(target, live_suite(tmp_path, chats(), [AHOY, bye], turns=[1, 3]), rules="ahoy")
    second = explain(target, rule_id="bye", rules="bye")
    assert (conclusions(first), conclusions(second)) == (("either", "spreads"), ("rule", "does_not_spread"))
    target.backend.requests.clear()
    assert stored_tests(tmp_path / "run").carrier.conclusion == "either"
    assert explain(target) == first and not target.backend.requests
