"""The runs that the first release stored open whole, resume, and have their verdicts corrected by `score`."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

import attnprobe
from attnprobe_harness.backends.served.server import Server
from attnprobe_harness.store.folder import DATABASE, FORMAT_VERSION, UPGRADES, open_run
from attnprobe_harness.store.merge import merge
from tests.support.commands import command
from tests.support.stored_runs.format_1 import whole
from tests.support.stored_runs.format_1.whole import STUDY, SUITES, contents
from tests.support.sweeps import stored_tables, sweep
from tests.support.tiktoken_encodings import use_tiktoken_encodings

STORED = Path(whole.__file__).parent


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "misread", tmp_path / "run")


def verdicts(folder):
    trials = stored_tables(folder).trials.query("arm == 'sweep'")
    return dict(zip(trials["question"], trials["adhered"].to_numpy(object, na_value=None), strict=True))


def layout(folder):
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master ORDER BY name")]
        columns = {
            name: [
                database.execute(f"PRAGMA {part}({name})").fetchall()
                for part in ("table_info", "foreign_key_list")
            ]
            for name in names
        }
        return database.execute("PRAGMA user_version").fetchone()[0], columns


def assert_as_released(name, folder):
    """Later columns may be added. Those of the release must hold what it exported."""
    released, now = json.loads((STORED / "exports.json").read_text())[name], contents(folder)
    assert {key: now[key] for key in released} == released


@pytest.mark.parametrize("name", [*STUDY, *SUITES])
def test_every_column_and_tensor_is_what_the_release_gave(name):
    assert_as_released(name, STUDY.get(name, STORED / name))


@pytest.mark.parametrize("name", SUITES)
def test_a_finished_run_resumes_with_no_request_and_no_model(name, tmp_path, monkeypatch):
    use_tiktoken_encodings()
    for asking in ("listing", "ask"):
        monkeypatch.setattr(Server, asking, Mock(side_effect=AssertionError("A request was sent.")))
    monkeypatch.setattr(
        "attnprobe.engines.weights.loader.ModelLoader.__call__", Mock(side_effect=AssertionError)
    )
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    meta = stored_tables(folder).meta
    attnprobe.run(
        SUITES[name] | {"score_first": 8},  # The release scored a cut-off reply as it stood.
        meta.entry.as_data(),
        out=folder,
        judge=meta.judge and meta.judge["entry"],
        progress=False,
    )
    assert_as_released(name, folder)


def test_reading_changes_nothing(run):
    before = (run / DATABASE).read_bytes()
    assert set(verdicts(run).values()) == {True}
    strict = command("gate", run, "--min-adherence", 1)
    assert (strict.exit_code, "Run `attnprobe score RUN`" in strict.output) == (3, True)
    assert (run / DATABASE).read_bytes() == before


def test_a_folder_that_cannot_be_written_is_read_whole(tmp_path, monkeypatch):
    """File modes do not stop root, so SQLite is told to open it read-only."""
    connect, folder = sqlite3.connect, shutil.copytree(STORED / "local", tmp_path / "run")
    monkeypatch.setattr(
        sqlite3,
        "connect",
        lambda path, **settings: connect(path and f"file:{path}?mode=ro", uri=True, **settings),
    )
    before = sorted(folder.rglob("*"))
    assert_as_released("local", folder)
    assert sorted(folder.rglob("*")) == before
    with pytest.raises(ValueError, match="readonly"), open_run(folder, write=True):
        pass


def test_score_corrects_the_verdicts(run):
    command("score", run)
    assert verdicts(run) == {
        "Empty?": None,
        "Broken off?": None,
        "Spaced?": False,
        "Reasoned?": False,
        "Sound?": True,
    }
    assert command("gate", run, "--min-adherence", 1).exit_code == 1


def test_a_writer_upgrades_it_to_what_a_new_run_has(run, tmp_path):
    sweep(tmp_path / "new")
    with open_run(run, write=True):
        assert layout(run) == layout(tmp_path / "new")
    assert (layout(run)[0], set(verdicts(run).values())) == (FORMAT_VERSION, {True})


def test_an_upgrade_that_fails_half_way_leaves_the_run_as_it_was(run, monkeypatch):
    before = layout(run)
    monkeypatch.setitem(UPGRADES, 1, f"{UPGRADES[1]} DROP TABLE no_such_table;")
    with pytest.raises(ValueError, match="no_such_table"), open_run(run, write=True):
        pass
    assert layout(run) == before


def test_it_merges_with_a_copy_that_was_read_again(run, tmp_path):
    command("score", run)
    merge([run, shutil.copytree(STORED / "misread", tmp_path / "old")], tmp_path / "joined")
    assert verdicts(tmp_path / "joined") == verdicts(run)
