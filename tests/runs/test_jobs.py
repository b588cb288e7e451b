"""Rules that quote one system prompt share each reply, and have their own verdicts and attention."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import attnprobe
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe.engines import transformers_engine
from attnprobe.engines.vllm_engine import VllmEngine
from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.workload import estimate_workload
from attnprobe_harness.store.merge import merge
from attnprobe_harness.store.shards import Shard
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.sweeps import Scripted, scripted_target, shown, stored_tables, sweep
from tests.support.tiny_models import eager_mass

POLICIES = {"brief": "Be brief.", "french": "Always answer in the French language.", "sign": "Sign as Ada."}
SAMPLED = {"sampling": {"temperature": 0.8}, "samples": 2}


def quoting(*names, **settings):
    rules = [
        {"id": name, "quote": POLICIES[name], "questions": ["Hello?"], "check": {"contains": name}}
        for name in names or POLICIES
    ]
    grid = {"moves": "none", "lengths": [120], "repeats": 2, "max_tokens": 4}
    return {"system_prompt": " ".join(POLICIES.values()), "rules": rules, **grid, **settings}


def counted(folder, suite):
    backend = Scripted(lambda request: ("brief sign", "stop"))
    return sweep(folder, suite, backend).trials, len(backend.requests)


def assert_mass_equals_eager_attention(folder, trials, weights):
    model = AutoModelForCausalLM.from_pretrained(weights, attn_implementation="eager")
    for row in trials[trials["arm"] != "absent"].itertuples():
        trial, tensors = shown(folder, row.trial_id), attnprobe.load_attention(folder, row.trial_id)
        ((start, stop),), last = trial["spans"]["rule"], row.prompt_tokens - 1
        assert raw_tokenizer().decode(trial["token_ids"][start:stop]).strip() == POLICIES[row.rule_id]
        ids = torch.tensor([trial["token_ids"] + trial["reply_token_ids"][:-1]])
        expected = eager_mass(model, ids, trial["spans"])[0]
        assert {name for name in tensors if name.startswith("prompt/")} == {
            f"prompt/{name}" for name in expected
        }
        for name, rows in expected.items():
            np.testing.assert_allclose(tensors[f"prompt/{name}"], rows[0, ..., last], atol=1e-5)
            np.testing.assert_allclose(tensors[f"reply/{name}"], rows[0, ..., last + 1 :].mean(-1), atol=1e-5)
        assert (row.position, row.attention_mass) == (start, pytest.approx(tensors["prompt/rule"].mean()))


@pytest.fixture
def written(monkeypatch):
    """The requests for which transformers writes a reply."""
    requests, decode = [], transformers_engine.decode

    def watched(lanes, wave, branch):
        requests.extend(request for pack in wave for request in pack.requests)
        return decode(lanes, wave, branch)

    monkeypatch.setattr(transformers_engine, "decode", watched)
    return requests


def test_three_rules_cost_one_generation_and_measure_three_spans(tiny_folder, tmp_path, written):
    trials = attnprobe.run(quoting(), tiny_folder, out=tmp_path, progress=False)
    # With no filler once, with each of two fillers, and those two without each rule.
    assert len(written) == trials["request_id"].nunique() == 1 + 2 + 2 * 3
    for _, alike in trials[trials["arm"] == "sweep"].groupby("repeat"):
        assert alike[["request_id", "measurement_id", "attention_mass"]].nunique().tolist() == [1, 3, 3]
    assert_mass_equals_eager_attention(tmp_path, trials, tiny_folder)


def test_a_rule_that_is_added_is_measured_along_the_stored_reply(tiny_folder, tmp_path, written):
    before = attnprobe.run(quoting("sign"), tiny_folder, out=tmp_path, progress=False)
    written.clear()
    after = attnprobe.run(quoting("french"), tiny_folder, out=tmp_path, progress=False)
    assert [request.label for request in written] == ["french at 120 tokens, absent arm"] * 2
    kept = [table.loc[table["arm"] != "absent", ["request_id", "timestamp"]] for table in (before, after)]
    assert kept[0].equals(kept[1])
    assert_mass_equals_eager_attention(tmp_path, after, tiny_folder)


def test_a_probe_measures_each_rule_on_the_one_reply(tiny_folder, tmp_path, monkeypatch):
    def babble(_, requests, follow_ups):
        yield from (Reply(request, "Hi", "length", 0.0, 3, [500, 600, 700]) for request in requests)

    monkeypatch.setattr(VllmEngine, "generate", babble)
    monkeypatch.setattr("attnprobe.engines.vllm_settings.require_vllm", lambda: None)
    entry = {"backend": "vllm", "model": str(tiny_folder)}
    trials = attnprobe.run(quoting(), entry, out=tmp_path, probe=100, progress=False)
    assert_mass_equals_eager_attention(tmp_path, trials, tiny_folder)


@pytest.mark.parametrize(("settings", "requests"), [({}, 9), (SAMPLED, 2 * (2 + 2 + 6))])
def test_each_rule_scores_the_reply_by_its_own_check(tmp_path, settings, requests):
    trials, count = counted(tmp_path, quoting(**settings))
    assert count == requests
    assert trials.groupby("rule_id")["adhered"].mean().to_dict() == {"brief": 1, "french": 0, "sign": 1}
    assert counted(tmp_path, quoting("sign", "french", "brief", **settings))[1] == 0


def test_the_plan_counts_a_shared_reply_once(tmp_path):
    trials, count = counted(tmp_path, quoting(**SAMPLED))
    planned = estimate_workload(Plan(load_suite(quoting(**SAMPLED)), scripted_target()))
    assert (planned.requests.total(), sum(planned.trials.values())) == (count, len(trials))


def test_a_reply_that_format_1_stored_serves_the_other_rules(tmp_path):
    counted(tmp_path, quoting("french"))
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        database.execute("UPDATE replies SET sent = NULL")  # as an upgrade leaves it
    assert counted(tmp_path, quoting())[1] == 2 * 2  # the other two rules' absent arms


def test_an_error_is_retried_once_for_all_its_rules(tmp_path):
    sweep(tmp_path, quoting(repeats=1), Scripted(lambda request: ("", "error")))
    trials, count = counted(tmp_path, quoting(repeats=1))
    assert (count, set(trials["status"])) == (1 + 1 + 3, {"ok"})


@pytest.mark.parametrize("settings", [{}, SAMPLED])
def test_shards_that_got_other_answers_each_keep_their_own(server, tmp_path, settings):
    """With no filler the rules go to different shards, which may each ask for the one prompt."""
    suite, asked = quoting(max_tokens=8, **settings), []
    for index in range(3):
        server.script = lambda call, index=index: f"Shard {index}"
        sweep = prepare(suite, server.entry())
        asked.append(
            run_sweep(sweep, tmp_path, Progress(), Budget(), visible=False, shard=Shard(index, 3)).trials
        )
    merge([tmp_path], tmp_path)
    joined, count = stored_tables(tmp_path), server.count
    assert joined.complete and joined.trials.query("arm == 'baseline'")["response"].nunique() > 1
    responses = pd.concat(asked).set_index("trial_id")["response"].to_dict()
    assert joined.trials.set_index("trial_id")["response"].to_dict() == responses
    server.run(suite, out=tmp_path)
    assert server.count == count
