"""`export --db` against a real PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import psycopg
import pytest
from psycopg.rows import dict_row

from tests.support.commands import attnprobe, rows
from tests.support.servers import free_port
from tests.support.sweeps import Scripted, suite_data, sweep

PASSWORD = "hunter2-0123"
HOSTILE = "'); DROP TABLE attnprobe_trials; -- %s :name \0 🙂"


@pytest.fixture(scope="module")
def url():
    programs, port = Path(os.environ["POSTGRES_BIN"]), free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(PASSWORD)

        def call(program, *arguments):
            subprocess.run([programs / program, "-D", "data", *arguments], cwd=folder, user=user, check=True)

        call(
            "initdb", "-U", "team", "-E", "UTF8", "--locale=C", "-A", "scram-sha-256", "--pwfile", "password"
        )
        call(
            "pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -c timezone=Asia/Tokyo"
        )
        try:
            yield f"postgresql://team:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            call("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def database(url):
    with psycopg.connect(url, autocommit=True, row_factory=dict_row) as connection:
        connection.execute("DROP TABLE IF EXISTS attnprobe_trials")
        yield connection


def stored(database):
    return {
        (row["run_id"], row["trial_id"]): row for row in database.execute("SELECT * FROM attnprobe_trials")
    }


def expected(*folders):
    names = {"suite": "test", "model": "scripted"}
    return {
        (row["run_id"], row["trial_id"]): row
        | names
        | {
            "timestamp": datetime.fromisoformat(row["timestamp"]),
            "response": row["response"].replace("\0", "\ufffd"),
        }
        for folder in folders
        for row in rows(folder)
    }


def test_exports_at_once_and_again_leave_each_trial_once_and_whole(url, database, tmp_path):
    folders = [tmp_path / "plain", tmp_path / "hostile"]
    sweep(folders[0])
    sweep(folders[1], backend=Scripted(lambda request: (HOSTILE, "stop")))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda folder: attnprobe("export", folder, "--db", url), folders * 2))
    assert [(result.returncode, PASSWORD in result.stderr) for result in results] == [(0, False)] * 4
    before = stored(database)
    assert before == expected(*folders)

    sweep(folders[0], suite_data({"check": {"contains": "know"}}))
    database.execute("ALTER TABLE attnprobe_trials DROP COLUMN position")
    for folder in folders:
        assert attnprobe("export", folder, "--db", url.replace("postgresql", "postgres")).returncode == 0
    assert before != stored(database) == expected(*folders)
    assert before.keys() == stored(database).keys()


def test_a_refusal_is_one_message_and_writes_nothing(url, database, tmp_path):
    sweep(tmp_path)
    wrong = attnprobe("export", tmp_path, "--db", url.replace(PASSWORD, "wrong-0123"))
    assert (wrong.returncode, len(wrong.stderr.splitlines())) == (2, 1)
    assert "authentication failed" in wrong.stderr and "wrong-0123" not in wrong.stderr

    attnprobe("export", tmp_path, "--db", url)
    database.execute("TRUNCATE attnprobe_trials; ALTER TABLE attnprobe_trials ADD CHECK (repeat = 0)")
    assert "Nothing was written" in attnprobe("export", tmp_path, "--db", url).stderr
    assert not stored(database)
