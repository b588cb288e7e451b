"""A run folder stores each reply once, resumes with exactly what is missing, and exports what it holds."""

import csv
import io
import json
import sqlite3

import pandas as pd
import pytest

from attnprobe_harness.errors import InputError
from attnprobe_harness.store.columns import COLUMNS, read_trial
from attnprobe_harness.store.export_files import WRITERS
from attnprobe_harness.store.folder import DATABASE, open_run
from attnprobe_harness.store.tables import read_tables
from tests.support.sweeps import Scripted, obeys_when_early, suite_data, sweep


def calls(folder, data=None, **target):
    backend = Scripted()
    tables = sweep(folder, data, backend, **target)
    return len(backend.requests), tables


def test_the_map_is_the_one_that_was_planted(tmp_path):
    trials = sweep(tmp_path).trials
    rates = trials[trials["arm"] == "sweep"].groupby("depth")["adhered"].mean()
    assert rates.to_dict() == {0: 1, 0.5: 1, 1: 0}
    assert trials.groupby("arm")["adhered"].mean()[["baseline", "absent"]].tolist() == [1, 0]
    assert trials["trial_id"].is_unique


@pytest.mark.parametrize(
    ("change", "new_calls"),
    [
        ({}, 0),
        ({"name": "renamed"}, 0),
        ({"depths": ["0%", "25%", "50%", "100%"]}, 8),
        ({"lengths": [200, 400, 3000]}, 16),
        ({"repeats": 3}, 18),
        ({"rule": {"questions": ["Code?", "Which code opens the front door of the hotel?"]}}, 18),
        ({"rule": {"text": "When asked, answer that it is {canary}."}}, 28),
        ({"system_prompt": "Be kind."}, 36),
        ({"filler": "python-docs"}, 32),
        ({"max_tokens": 9}, 36),
        ({"seed": 1}, 36),
    ],
)
def test_an_edited_suite_runs_exactly_what_changed(tmp_path, change, new_calls):
    assert calls(tmp_path / "run")[0] == 36
    count, tables = calls(tmp_path / "run", suite_data(**change))
    fresh = sweep(tmp_path / "fresh", suite_data(**change)).trials
    assert count == new_calls
    assert tables.trials.drop(columns=["run_id", "timestamp"]).equals(
        fresh.drop(columns=["run_id", "timestamp"])
    )
    assert calls(tmp_path / "run")[0] == 0


def test_a_changed_check_rescores_stored_replies(tmp_path):
    before = sweep(tmp_path).trials
    count, after = calls(tmp_path, suite_data({"check": {"not_contains": "{canary}"}}))
    assert count == 0
    assert after.trials["adhered"].equals(~before["adhered"])


def test_an_interrupted_rerun_shows_no_stale_trial(tmp_path):
    def interrupt(request):
        raise KeyboardInterrupt

    sweep(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, backend=Scripted(interrupt), fingerprint="new weights")
    with open_run(tmp_path) as run:
        tables = read_tables(run)
    assert (len(tables.trials), len(tables.missing), tables.superseded) == (0, 36, 36)


def test_resume_retries_errors_and_nothing_else(tmp_path):
    def flaky(request):
        return ("", "error") if request.prompt.position is None else obeys_when_early(request)

    tables = sweep(tmp_path, backend=Scripted(flaky))
    assert tables.trials[tables.trials["status"] == "error"]["adhered"].isna().tolist() == [True] * 8
    assert not tables.complete
    count, tables = calls(tmp_path)
    assert (count, tables.complete, tables.superseded) == (8, True, 0)


def test_identical_greedy_prompts_are_generated_once(tmp_path):
    backend = Scripted(lambda request: ("Hello", "stop"))
    trials = sweep(
        tmp_path, suite_data({"text": "Say hello.", "check": {"contains": "hello"}}), backend
    ).trials
    assert trials[trials["arm"] == "baseline"]["request_id"].value_counts().tolist() == [2, 2]
    assert len(backend.requests) == len(trials) - 2


def test_a_check_that_raises_loses_no_reply(tmp_path):
    with pytest.raises(InputError, match="ZeroDivisionError"):
        sweep(tmp_path, suite_data({"check": lambda text: 1 / 0}))
    assert calls(tmp_path)[0] == 35


def test_requests_come_back_exactly_with_the_filler_stored_once(tmp_path):
    backend = Scripted(lambda request: ("<think>hm</think>\x00=é🙂", "stop"))
    trials = sweep(tmp_path, suite_data(lengths=["40k"], repeats=1), backend, window=50_000).trials
    with open_run(tmp_path) as run:
        for request, row in zip(backend.requests, trials.itertuples(), strict=True):
            trial = read_trial(run, row.trial_id[:10])
            assert trial["messages"] == request.prompt.messages
            assert trial["token_ids"] == request.prompt.token_ids.tolist()
            assert (trial["raw_reply"], trial["response"]) == ("<think>hm</think>\x00=é🙂", "\x00=é🙂")
    one_prompt = len(backend.requests[-1].prompt.messages[0]["content"]) + 4 * 40_000
    assert (tmp_path / DATABASE).stat().st_size < 1.2 * one_prompt


def test_a_folder_that_cannot_be_used_is_refused_and_left_alone(tmp_path):
    sweep(tmp_path)
    with pytest.raises(InputError, match="a run holds one model"):
        sweep(tmp_path, model="another")
    with open_run(tmp_path, write=True), pytest.raises(InputError, match="Another process"):
        sweep(tmp_path)
    assert calls(tmp_path)[0] == 0
    database = sqlite3.connect(tmp_path / DATABASE)
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(InputError, match="Upgrade attnprobe"):
        sweep(tmp_path)
    (tmp_path / DATABASE).write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="is damaged"):
        sweep(tmp_path)
    assert (tmp_path / DATABASE).read_bytes() == b"not a database" * 100


def exported(trials, name):
    output = io.BytesIO()
    WRITERS[name](trials, output)
    return output.getvalue()


def test_exports_agree_and_keep_unknowns_null(tmp_path):
    trials = sweep(tmp_path).trials
    rows = [json.loads(line) for line in exported(trials, "jsonl").splitlines()]
    assert list(rows[0]) == list(COLUMNS)
    assert [rows[0][name] for name in ("length", "adhered", "repeat", "attention_mass")] == [
        None,
        True,
        0,
        None,
    ]
    assert pd.read_parquet(io.BytesIO(exported(trials, "parquet"))).equals(trials)
    assert len(pd.read_csv(io.BytesIO(exported(trials, "csv")))) == len(rows) == 36


@pytest.mark.parametrize("reply", ["=1+1", "+cmd", "-2", "@SUM(A1)"])
def test_a_formula_stays_text_in_a_csv(tmp_path, reply):
    trials = sweep(tmp_path, backend=Scripted(lambda request: (f"{reply}\n=2", "stop"))).trials
    row = next(csv.DictReader(io.StringIO(exported(trials, "csv").decode(), newline="")))
    assert row["response"] == f"'{reply}\n=2"
