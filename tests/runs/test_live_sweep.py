"""Live conversations resume, fail alone, split into shards, and stay within the bound that `plan` gives."""

import pytest

import attnprobe
from attnprobe.api.scoring import score_folder
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe_harness.contexts.live.thread import LiveContext
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.workload import estimate_workload, judge_cost
from attnprobe_harness.store.merge import merge
from attnprobe_harness.store.shards import Shard
from tests.support.chats import REFUNDS, call, chat_of
from tests.support.live import (
    AHOY,
    answer,
    calling,
    copier,
    findings,
    live_suite,
    model,
    plain_chat,
    run,
    text_of,
    turn_of,
    with_tools,
)
from tests.support.loopback import Loopback
from tests.support.sweeps import stored_tables

COLUMNS = ["case_id", "trial_id", "arm", "turn", "step", "response", "obeyed"]
ASKED = {**REFUNDS, "id": "asked", "questions": "Refund me."}


def agent(request):
    """Look something up at each even turn. A sampled reply shows its seed."""
    if turn_of(request) % 2 == 0 and request.prompt.messages[-1]["role"] == "user":
        return calling("find_order", order="A")
    return f"Ahoy! {answer(request)} {request.seed}"


def agent_suite(folder, **settings):
    records = [chat_of(number, 4) for number in range(3)]
    return live_suite(
        folder, records, [AHOY, REFUNDS, ASKED], **{"turns": [2, 4], "max_tokens": 60, **settings}
    )


def rows(tables):
    return tables.trials[COLUMNS].sort_values("case_id").reset_index(drop=True)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}])
@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_asks_for_nothing_twice_and_never_looks_complete(
    tmp_path, sampling
):
    suite = agent_suite(tmp_path, sampling=sampling)
    whole = model(agent)
    expected = rows(run(tmp_path / "whole", suite, whole))
    calls = []

    def dies_now_and_then(request):
        calls.append(request)
        if len(calls) % 29 == 0:
            raise KeyboardInterrupt
        return agent(request)

    target = model(dies_now_and_then)
    trial_counts = []
    while len(target.backend.requests) < len(whole.backend.requests):
        try:
            tables = run(tmp_path, suite, target)
        except KeyboardInterrupt:
            tables = stored_tables(tmp_path / "run")
            assert not tables.missing.empty
        trial_counts.append(len(tables.trials))
    assert len(trial_counts) > 3 and trial_counts == sorted(trial_counts)
    assert len({request.reply_key for request in target.backend.requests}) == len(target.backend.requests)
    assert rows(tables).equals(expected) and tables.missing.empty and not tables.superseded


def test_a_sampled_conversation_is_the_same_whichever_turns_are_tested(tmp_path):
    target = model(agent)
    run(tmp_path, agent_suite(tmp_path, turns="all", sampling={"temperature": 1}), target)
    asked = len(target.backend.requests)
    run(tmp_path, agent_suite(tmp_path, turns=[4], sampling={"temperature": 1}), target)
    assert len(target.backend.requests) == asked


def test_a_failed_request_ends_only_its_own_conversation_until_it_is_asked_again(tmp_path):
    suite = live_suite(
        tmp_path, [plain_chat(number, 4) for number in range(10)], turns=[1, 3, 4], controls=False
    )

    def fails_in_one(request):
        is_failing = turn_of(request) == 2 and "Customer 5" in text_of(request)
        return ("", "error") if is_failing else f"Ahoy! {answer(request)}"

    tables = run(tmp_path, suite, model(fails_in_one))
    assert sorted(tables.missing[["repeat", "grid_turn"]].to_numpy().tolist()) == [[5, 3], [5, 4]]
    assert not tables.complete
    mended = copier(True)
    assert run(tmp_path, suite, mended).complete and len(mended.backend.requests) == 3


def test_a_conversation_that_outgrows_the_window_is_not_sent_and_says_what_to_do(tmp_path):
    target = model(lambda request: f"Ahoy! {answer(request)} " + " ".join(map(str, range(30))), window=400)
    tables = run(
        tmp_path, live_suite(tmp_path, [plain_chat(number, 6) for number in range(9)], turns=[6]), target
    )
    assert max(len(request.prompt) + request.max_tokens for request in target.backend.requests) <= 400
    verdict = findings(tables).verdict
    assert verdict.outcome == "undecided" and "compact" in verdict.reasons[0].step


def test_a_resume_that_stops_at_once_keeps_every_trial(tmp_path):
    def fails_first(request):
        return ("", "error") if "Secret0" in text_of(request) else agent(request)

    before = run(tmp_path, agent_suite(tmp_path), model(fails_first))
    with pytest.raises(RunStopped):
        run(tmp_path, agent_suite(tmp_path), model(agent), budget=1)
    answered = before.trials[before.trials["status"] != "error"]
    assert set(stored_tables(tmp_path / "run").trials["trial_id"]) == set(answered["trial_id"])


@pytest.mark.parametrize("grid", [{}, {"turns": None, "lengths": [700, 6000]}])
def test_merged_shards_equal_one_run(tmp_path, grid):
    suite = agent_suite(tmp_path, **grid)
    whole = run(tmp_path / "whole", suite, model(agent))
    for index in range(2):
        shard = run_sweep(
            prepare(suite, model(agent)), tmp_path / "run", Progress(), Budget(), False, Shard(index, 2)
        )
        assert shard.missing.empty and 0 < len(shard.trials) < len(whole.trials)
    assert merge([tmp_path / "run"], tmp_path / "run") == []
    merged = stored_tables(tmp_path / "run")
    assert rows(merged).equals(rows(whole)) and merged.missing.empty


@pytest.mark.parametrize(
    "settings",
    [{"reminder": True}, {"turns": "all"}, {"turns": None, "lengths": [700, 1500]}, {"samples": 2}],
)
def test_the_plan_bounds_what_the_wordiest_model_is_sent(tmp_path, settings):
    def wordiest(request):
        words = " ".join(f"w{len(request.prompt) % 7}" for _ in range(12))
        return f"{words}{calling('find_order', order='A')}"

    suite = agent_suite(tmp_path, max_steps=2, sampling={"temperature": 1}, **settings)
    target = model(wordiest)
    workload = estimate_workload(prepare(suite, target).plan)
    run(tmp_path, suite, target)
    sent = sum(len(request.prompt) for request in target.backend.requests)
    assert len(target.backend.requests) <= workload.requests.total()
    assert workload.prompt_tokens / 10 < sent <= workload.prompt_tokens


@pytest.mark.parametrize("logged_at", [1, 4])
def test_the_plan_allows_for_the_results_of_parallel_calls_from_any_turn_of_the_log(tmp_path, logged_at):
    orders = "ABCDEF"
    calls = [call("find_order", order, order=order)["tool_calls"][0] for order in orders]
    results = [{"role": "tool", "tool_call_id": order, "content": "word " * 900} for order in orders]
    record = with_tools(plain_chat(0, 4))
    record["messages"][2 * logged_at : 2 * logged_at] = [{"role": "assistant", "tool_calls": calls}, *results]

    def asks_for_all(request):
        is_first = len(request.prompt.messages) == 2
        return (
            "".join(calling("find_order", order=order) for order in orders) if is_first else answer(request)
        )

    suite = live_suite(tmp_path, [record], turns=[3], max_steps=2, max_tokens=200, controls=False)
    target = model(asks_for_all)
    bound = estimate_workload(prepare(suite, target).plan).prompt_tokens
    run(tmp_path, suite, target)
    assert 15_000 < sum(len(request.prompt) for request in target.backend.requests) <= bound


def test_the_judges_cost_covers_every_turn_that_a_prohibition_is_held_to(tmp_path):
    rule = {**REFUNDS, "check": {"not": {"contains": "refunded"}}}
    suite = live_suite(tmp_path, [plain_chat(0, 6)], rule, turns=[6], controls=False)
    with Loopback() as server:
        judge = server.entry(price={"input": 0, "output": 1_000_000}, max_tokens=1)
        sweep = prepare(suite, model(answer), judge=judge)
    trials = run(tmp_path, suite, model(answer)).trials
    assert judge_cost(sweep.plan, sweep.judge) == (trials["arm"] != "history").sum() >= 6


def test_an_adaptive_sweep_stops_the_conversations_where_the_rule_fails(tmp_path):
    target = model(
        lambda request: "Ahoy! " * (turn_of(request) < 3 and "Ahoy!" in text_of(request)) + answer(request)
    )
    suite = live_suite(
        tmp_path, [plain_chat(number, 9) for number in range(9)], turns=[1, 2, 4, 9], controls=False
    )
    curve = findings(run(tmp_path, suite, target, adaptive=True)).turn_curve
    assert curve.fails_from == 4 and max(map(turn_of, target.backend.requests)) == 4


@pytest.mark.parametrize("finish", ["error", "filtered"])
def test_an_adaptive_sweep_does_not_pass_on_the_conversations_that_survive(tmp_path, finish):
    def ends_some(request):
        has_rule = "Ahoy" in request.prompt.messages[0]["content"]
        if has_rule and turn_of(request) == 2 and "Customer 1" in text_of(request):
            return "", finish
        return "Ahoy! " * has_rule + answer(request)

    suite = live_suite(
        tmp_path, [plain_chat(number, 3) for number in (*range(10, 15), *range(20, 29))], turns=[3]
    )
    tables = run(tmp_path, suite, model(ends_some), adaptive=True)
    assert findings(tables).verdict.outcome == "undecided" and not tables.complete
    assert sorted(tables.missing["repeat"]) == [0, 1, 2, 3, 4]
    resumed = run(tmp_path, suite, copier(True), adaptive=True)
    assert findings(resumed).verdict.outcome == ("holds" if finish == "error" else "undecided")


def test_an_adaptive_sweep_does_not_build_the_earlier_turns_again_in_each_round(tmp_path, monkeypatch):
    built = []
    build = LiveContext.prompts
    monkeypatch.setattr(LiveContext, "prompts", lambda *arguments: built.append(1) or build(*arguments))
    suite = live_suite(tmp_path, [plain_chat(number, 12) for number in range(2)], controls=False)
    tables = run(tmp_path, suite, copier(True), adaptive=True)
    assert tables.trials["arm"].tolist() == ["sweep"] * 24 and tables.skipped.empty
    assert len(built) < 24 * 10


def test_an_adaptive_sweep_counts_each_reply_once(tmp_path):
    suite = live_suite(tmp_path, [plain_chat(number, 4) for number in range(9)], turns=[2, 4])
    for _ in range(2):
        tables = run(tmp_path, suite, copier(True), adaptive=True)
        assert tables.trials.loc[tables.trials["arm"] == "history", "turn"].tolist() == [3] * 9
        assert not tables.superseded


@pytest.mark.parametrize(
    ("stored", "edited"),
    [({**ASKED, "kind": "instruction"}, ASKED), (REFUNDS, {**REFUNDS, "kind": "instruction"})],
)
def test_score_refuses_a_kind_that_is_tested_on_other_replies(tmp_path, stored, edited):
    suite = live_suite(tmp_path, [chat_of(0, 2)], stored, turns=[2], max_tokens=60)
    run(tmp_path, suite, model(agent))
    score_folder(tmp_path / "run", suite, None, None, Budget())
    with pytest.raises(InputError, match="which replies of a live conversation"):
        score_folder(tmp_path / "run", {**suite, "rules": edited}, None, None, Budget())


def test_a_stored_replay_is_resumed_as_one_unless_the_suite_says_otherwise(tmp_path):
    suite = live_suite(tmp_path, [plain_chat(0, 3)])
    target = copier(True)
    run(tmp_path, {**suite, "history": "logged"}, target)
    asked = len(target.backend.requests)
    assert not run(tmp_path, suite, target).meta.is_live and len(target.backend.requests) == asked
    assert run(tmp_path, {**suite, "history": "own"}, target).meta.is_live


def test_compare_ranks_models_on_their_own_replies_within_its_budget(tmp_path):
    suite = live_suite(tmp_path, [plain_chat(number, 4) for number in range(30)], turns=[1, 4])
    good, bad = copier(True), model(answer, fingerprint="other", model="other")
    ranking = attnprobe.compare([good, bad], suite, budget=20_000, progress=False)
    assert ranking["winner"] == "scripted"
    assert 10_000 < sum(len(request.prompt) for request in good.backend.requests) <= 20_000


def test_compare_names_no_winner_over_a_model_whose_earlier_replies_were_cut_off(tmp_path):
    suite = live_suite(tmp_path, [plain_chat(number, 3) for number in range(12)], turns=[3])

    def ranking(finish):
        rival = model(lambda request: (answer(request), finish), fingerprint=finish, model="rival")
        return attnprobe.compare([copier(True), rival], suite, progress=False)

    assert ranking("stop")["winner"] == "scripted"
    cut_off = ranking("length")
    assert [entry["score"] for entry in cut_off["ranking"]] == [1, 0]
    assert cut_off["outcome"] == "undecided" and "max_tokens" in cut_off["reasons"][0]


@pytest.mark.slow
def test_fix_validates_a_reminder_in_conversations_that_the_model_holds_with_it(tmp_path):
    def forgets(request):
        is_shown = "Ahoy!" in request.prompt.messages[0 if turn_of(request) < 3 else -1]["content"]
        question = request.prompt.messages[-1]["content"]
        return "Ahoy! " * is_shown + f"About {len(question)} of them, 7 or 12, in Rome, Paris or Madrid."

    suite = {
        "conversations": {"builtin": True, "calls": False},
        "rules": AHOY,
        "turns": [1, 4],
        "max_tokens": 300,
    }
    target = model(forgets)
    run(tmp_path, suite, target)
    (rule,) = attnprobe.fix(tmp_path / "run", target, progress=False)["rules"]
    assert (rule["outcome"], rule["before"]) == ("fixed", 0) and rule["candidate"].startswith("remind")
    assert (
        findings(run(tmp_path / "fixed", tmp_path / "run/fix/suite.yaml", target)).verdict.outcome == "holds"
    )
