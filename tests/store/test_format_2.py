"""The runs that the second release stored open whole, and get a verdict once they are scored again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import attnprobe
from attnprobe_harness.store.folder import DATABASE
from tests.support.commands import command
from tests.support.simulated_runs import reported
from tests.support.stored_runs.format_1.whole import contents
from tests.support.stored_runs.format_2 import make, with_fixes
from tests.support.sweeps import Scripted, stored_tables, sweep

STORED = Path(make.__file__).parent


@pytest.mark.parametrize("name", make.NAMES)
def test_every_column_is_what_the_release_gave(name):
    released, now = json.loads((STORED / "exports.json").read_text())[name], contents(STORED / name)
    assert {key: now[key] for key in released} == released


def test_its_fix_is_still_shown():
    assert reported(stored_tables(STORED / "fixed"))[0]["fix"]["outcome"] == "fixed"


def test_a_break_in_its_logs_fails():
    assert reported(stored_tables(STORED / "logged"))[1].state == "Broken in 1 of 10 conversations"


def test_its_limit_stands_once_it_is_scored_again(tmp_path):
    folder = shutil.copytree(STORED / "adaptive", tmp_path / "run")
    assert command("gate", folder, "--min-length", 120).exit_code == 3
    command("score", folder)
    assert command("gate", folder, "--min-length", 120).exit_code == 0


def resumed(folder, suite):
    """Run the suite again in a copy of a stored run, and return the requests that were sent and the trials."""
    with closing(sqlite3.connect(folder / DATABASE)) as database, database:
        # Without this link to their trials the cases are built again, so their ids are tested too.
        database.execute("UPDATE cases SET trial_id = NULL")
    backend = Scripted(lambda _: ("No.", "stop"))
    return backend.requests, sweep(folder, suite, backend).trials


@pytest.mark.parametrize("name", with_fixes.SUITES)
def test_a_run_with_fixes_resumes_without_asking_again(name, tmp_path):
    stored = STORED / "fix_kinds" / name
    suite = with_fixes.SUITES[name] | ({"history": "logged"} if name == "chats" else {})
    requests, trials = resumed(shutil.copytree(stored, tmp_path / "run"), suite)
    # The neutral control's prompt has lost the reply that it held, so only that one is new.
    assert {request.id for request in requests} == set(trials.query("arm == 'neutral'")["request_id"])
    ids, others = ["trial_id", "prompt_version"], "arm != 'neutral'"
    assert trials.query(others)[ids].equals(stored_tables(stored).trials.query(others)[ids])


@pytest.mark.parametrize("name", ["adaptive", "fixed"])
def test_a_sweep_asks_for_no_stored_reply_again(name, tmp_path):
    target = make.forgetful()
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    attnprobe.run(make.SUITE, target, out=folder, adaptive=name == "adaptive", progress=False)
    stored_ids = set(stored_tables(STORED / name).trials["request_id"])
    assert stored_ids <= set(stored_tables(folder).trials["request_id"])
    assert not stored_ids & {request.id for request in target.backend.requests}
