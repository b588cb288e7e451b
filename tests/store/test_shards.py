"""Shards and `merge`, against the same sweep in one process."""

import json
import os
import sqlite3
from contextlib import closing

import pytest
import torch
import typer
from hypothesis import given
from hypothesis import strategies as st

from attnprobe import InputError
from attnprobe.api.shards import claim_shard
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe.cli import trials
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.merge import merge
from attnprobe_harness.store.shards import Shard
from tests.support.loopback import Fails, Loopback, obeys
from tests.support.sweeps import shown, small, stored_tables

SUITE = small(lengths=250, repeats=3)
PER_RUN_COLUMNS = ["run_id", "timestamp", "latency_s"]


def run_shard(server, folder, shard, suite=SUITE, judge=None):
    sweep = prepare(suite, server.entry(), judge=judge)
    return run_sweep(sweep, folder, Progress(), Budget(), visible=False, shard=Shard.parse(shard))


def assert_same(folder, expected):
    assert (
        stored_tables(folder)
        .trials.drop(columns=PER_RUN_COLUMNS)
        .equals(expected.drop(columns=PER_RUN_COLUMNS))
    )


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 50))), st.integers(1, 6))
def test_shares_are_whole_groups_that_cover_the_job_evenly(items, count):
    shares = [Shard(index, count).share(items, lambda i: i[0], lambda i: i[1]) for index in range(count)]
    assert sorted(item for share in shares for item in share) == sorted(items)
    assert sum(len({group for group, _ in share}) for share in shares) == len({group for group, _ in items})
    loads = [sum(work for _, work in share) for share in shares]
    assert max(loads) - min(loads) <= max(sum(w for g, w in items if g == group) for group in range(10))


@pytest.mark.parametrize("text", ["2/2", "0/0", "-1/2", "1", "a/b", "0/99999"])
def test_a_shard_that_cannot_exist_is_refused(text):
    with pytest.raises(InputError, match="from 0 to N-1"):
        Shard.parse(text)


@pytest.mark.parametrize("mode", ["followup", "inline"])
def test_merged_shards_equal_one_process_with_self_reports_and_a_judge(server, tmp_path, mode):
    suite = {**SUITE, "self_report": mode}
    with Loopback(lambda _: json.dumps({"rationale": "r", "adhered": True, "leaked": False})) as judge:
        whole = server.run(suite, out=tmp_path / "whole", judge=judge.entry())
        asked = server.count
        for index in range(2):
            assert run_shard(server, tmp_path / f"node{index}", f"{index}/2", suite, judge.entry()).complete
    assert server.count == 2 * asked
    sources = {file: file.read_bytes() for file in tmp_path.glob("node*/**/run.sqlite")}
    assert merge([tmp_path / "node0", tmp_path / "node1"], tmp_path / "joined") == []
    assert_same(tmp_path / "joined", whole)
    assert whole["judge_adhered"].count() == whole["self_adhered"].count() == len(whole)
    for trial_id in whole["trial_id"]:
        ours, theirs = (shown(tmp_path / name, trial_id) for name in ("joined", "whole"))
        assert ours["raw_request"] == theirs["raw_request"]
        assert ours["self_attempts"][0]["messages"] == theirs["self_attempts"][0]["messages"]
    assert len(sources) == 2 and all(file.read_bytes() == held for file, held in sources.items())


def test_merge_says_that_a_shard_is_missing_and_can_be_repeated(server, tmp_path):
    for shard in ("0/3", "2/3"):
        run_shard(server, tmp_path, shard)
    with pytest.raises(InputError, match="attnprobe merge"):
        stored_tables(tmp_path)
    with pytest.raises(typer.Exit) as exited:
        trials.merge([tmp_path])
    assert exited.value.exit_code == 3
    assert not stored_tables(tmp_path).missing.empty
    run_shard(server, tmp_path, "1/3")
    assert stored_tables(tmp_path).unmerged == 1
    merge([tmp_path], tmp_path)
    assert_same(tmp_path, server.run(SUITE))


def test_a_job_goes_on_with_another_number_of_shards_or_none(server, tmp_path):
    expected, asked = server.run(SUITE), server.count
    run_shard(server, tmp_path, "0/3")
    run_shard(server, tmp_path, "1/2")
    server.run(SUITE, out=tmp_path)
    for shard in ("0/4", "3/4"):
        run_shard(server, tmp_path, shard)
    assert server.count == 2 * asked
    merge([tmp_path], tmp_path)
    assert_same(tmp_path, expected)


def test_a_retried_error_replaces_the_one_that_was_merged(server, tmp_path):
    server.script = lambda call: Fails(500) if call.number == 3 else obeys(call)
    for _ in range(2):
        for shard in ("0/2", "1/2"):
            run_shard(server, tmp_path, shard)
        merge([tmp_path], tmp_path)
        assert stored_tables(tmp_path).complete == (server.count > 24)
    assert_same(tmp_path, server.run(SUITE))


def test_a_shard_of_an_earlier_suite_never_passes_for_the_new_one(server, tmp_path):
    edited = {**SUITE, "system_prompt": "Be brief."}
    run_shard(server, tmp_path / "run", "0/2")
    edited_trials = run_shard(server, tmp_path / "run", "1/2", edited).trials
    (warning,) = merge([tmp_path / "run"], tmp_path / "run")
    assert "0-of-2 was run with an earlier suite" in warning
    assert set(stored_tables(tmp_path / "run").trials["trial_id"]) == set(edited_trials["trial_id"])
    run_shard(server, tmp_path / "other", "0/2")
    with pytest.raises(InputError, match="not parts of one run"):
        merge([tmp_path / "run", tmp_path / "other"], tmp_path / "joined")


@pytest.mark.parametrize(
    ("option", "visible", "shard", "own"),
    [(None, None, Shard(3, 4), "2,3"), ("1/2", "4,5,6,7", Shard(7, 8), "6,7")],
)
def test_a_launched_rank_takes_its_share_and_its_gpus(option, visible, shard, own, monkeypatch):
    ranks = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "1"}
    monkeypatch.setattr(os, "environ", ranks | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert claim_shard(option) == shard
    assert os.environ == {"CUDA_VISIBLE_DEVICES": own}


def test_a_shard_cannot_bring_another_model_into_a_run(server, tmp_path):
    def other(folder, shard):
        sweep = prepare(SUITE, server.entry(model="other"))
        run_sweep(sweep, folder, Progress(), Budget(), visible=False, shard=Shard.parse(shard))

    expected, asked = server.run(SUITE, out=tmp_path / "whole"), server.count
    with pytest.raises(InputError, match="a run holds one model"):
        other(tmp_path / "whole", "0/2")
    assert (server.count, stored_tables(tmp_path / "whole").unmerged) == (asked, 0)
    merge([tmp_path / "whole"], tmp_path / "whole")
    assert_same(tmp_path / "whole", expected)

    run_shard(server, tmp_path / "split", "0/2")
    other(tmp_path / "split", "1/2")
    with pytest.raises(InputError, match=r"0-of-2 holds trials of .* a run holds one model"):
        merge([tmp_path / "split"], tmp_path / "split")


def test_a_large_merge_does_not_lock_out_a_running_shard(server, tmp_path, monkeypatch):
    counts = []

    def outgrow_the_page_cache(run, _):
        run.insert("chunks", {"hash": "large", "data": bytes(8_000_000)})
        with closing(sqlite3.connect(tmp_path / "run.sqlite", timeout=0)) as reader:
            counts.append(reader.execute("SELECT count(*) FROM replies").fetchone())

    run_shard(server, tmp_path, "0/2")
    monkeypatch.setattr("attnprobe_harness.store.merge.rescore", outgrow_the_page_cache)
    merge([tmp_path], tmp_path)
    assert counts == [(0,)]
