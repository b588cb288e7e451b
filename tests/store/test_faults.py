"""A full disk and a damaged folder each give one message, and lose nothing."""

import errno
import os
import sqlite3
import sys
from contextlib import closing
from unittest.mock import Mock

import pytest

from attnprobe import cli
from attnprobe_harness.errors import InputError
from attnprobe_harness.files import atomic_write
from attnprobe_harness.store.folder import DATABASE
from tests.support.sweeps import Scripted, shown, stored_tables, suite_data, sweep

NO_SPACE = OSError(errno.ENOSPC, "No space left on device")


def test_a_full_database_keeps_its_trials_and_resumes(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def cramped(*arguments, **settings):
        database = connect(*arguments, **settings)
        database.execute("PRAGMA max_page_count = 40")
        return database

    with monkeypatch.context() as patch, pytest.raises(InputError, match="The disk is full"):
        patch.setattr(sqlite3, "connect", cramped)
        sweep(tmp_path, suite_data(repeats=4))
    kept, backend = len(stored_tables(tmp_path).trials), Scripted()
    assert 0 < kept < 72
    assert sweep(tmp_path, suite_data(repeats=4), backend).complete
    assert len(backend.requests) == 72 - kept


def test_a_full_disk_beside_the_database_is_named_too(tmp_path):
    with pytest.raises(InputError, match="The disk is full"):
        sweep(tmp_path, backend=Scripted(Mock(side_effect=NO_SPACE)))


def test_a_full_disk_leaves_an_earlier_export_whole(tmp_path, monkeypatch, capsys):
    sweep(tmp_path / "run")
    (export := tmp_path / "trials.csv").write_text("earlier")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=NO_SPACE))
    monkeypatch.setattr(sys, "argv", ["attnprobe", "export", str(tmp_path / "run"), "-o", str(export)])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    (message,) = capsys.readouterr().err.splitlines()
    assert f"The disk is full, so {export}" in message
    assert export.read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"run", "trials.csv"}


def test_a_file_keeps_its_link_and_its_permissions(tmp_path):
    (tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(tmp_path / "file")
    with atomic_write(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), (tmp_path / "file").read_text()) == (True, "new")
    assert link.stat().st_mode & 0o777 == 0o600


def test_any_lost_page_is_refused_and_nothing_is_written(tmp_path):
    sweep(tmp_path)
    whole, size = (tmp_path / DATABASE).read_bytes(), 4096
    for start in range(0, len(whole), size):
        for damaged in (whole[:start] + bytes(size) + whole[start + size :], whole[: start + 100]):
            (tmp_path / DATABASE).write_bytes(damaged)
            with pytest.raises(InputError, match="is damaged"):
                stored_tables(tmp_path)
    with pytest.raises(InputError, match="is damaged"):
        sweep(tmp_path)
    assert (tmp_path / DATABASE).read_bytes() == damaged


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE meta SET value = '{' WHERE key = 'suite'",
        "UPDATE replies SET measures = 'x'",
        "UPDATE chunks SET data = x'00'",
        "DELETE FROM chunks",
    ],
)
def test_a_spoilt_row_is_named_as_damage(tmp_path, damage):
    trial_id = sweep(tmp_path).trials["trial_id"].iloc[-1]
    with closing(sqlite3.connect(tmp_path / DATABASE)) as database, database:
        database.execute(damage)
    with pytest.raises(InputError, match="is damaged"):
        shown(tmp_path, trial_id)
