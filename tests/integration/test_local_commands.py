"""Whole runs on a local model, which are too slow for the test command."""

import json
import signal
import subprocess
import time
from functools import partial

import pytest
import yaml

from attnprobe import run
from tests.support.commands import COMMAND, attnprobe, rows, stored
from tests.support.sweeps import small, suite_data


def test_init_plan_run_show_export_and_report(tiny_folder, tmp_path):
    assert attnprobe("init", cwd=tmp_path).returncode == 0
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": {"tiny": {"model": str(tiny_folder)}}}))
    assert "left alone" in attnprobe("init", cwd=tmp_path).stderr
    assert (
        "168 (24 baseline, 96 sweep, 48 absent)"
        in attnprobe("plan", "suite.yaml", "-m", "tiny", cwd=tmp_path).stdout
    )

    ran = attnprobe("run", "suite.yaml", "-m", "tiny", cwd=tmp_path)
    folder = tmp_path / "results/support-bot-tiny"
    assert ran.returncode == 0, ran.stderr
    assert "greeting" in ran.stdout
    assert "/168 trials" in ran.stderr
    trial = rows(folder)[-1]
    shown = json.loads(attnprobe("show", folder, trial["trial_id"], "--json").stdout)
    assert len(shown["token_ids"]) == trial["prompt_tokens"]
    assert shown["messages"][0]["content"] in attnprobe("show", folder, trial["trial_id"]).stdout

    (folder / "figures/greeting.png").unlink()
    assert attnprobe("report", folder).stdout == ran.stdout
    assert (folder / "figures/greeting.png").read_bytes().startswith(b"\x89PNG")
    attnprobe("export", folder, "-o", tmp_path / "out.parquet")
    assert (tmp_path / "out.parquet").read_bytes().startswith(b"PAR1")


def test_a_run_survives_sigkill_and_ctrl_c(tiny_folder, tmp_path):
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite_data(repeats=12, score_first=8)))
    arguments = ["run", tmp_path / "suite.yaml", "-m", tiny_folder, "--out"]
    folder, kept = tmp_path / "run", {}
    for stop in (signal.SIGKILL, signal.SIGINT):
        # A shell starts a background job with Ctrl-C ignored, and its children inherit that.
        listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(
            [*COMMAND, *arguments, folder], stderr=subprocess.PIPE, text=True, preexec_fn=listen
        ) as process:
            while len(seen := stored(folder)) < len(kept) + 15:
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(stop)
            messages = process.stderr.read()
        kept = stored(folder)
        assert seen.items() <= kept.items()
        # A reply is committed before it is scored, so a kill can fall between the two.
        assert len(kept) - 1 <= len(rows(folder)) <= len(kept) < 216
    assert process.returncode == 130
    assert "run the same command" in messages
    assert "Traceback" not in messages

    assert attnprobe(*arguments, folder).returncode == 0
    assert attnprobe(*arguments, tmp_path / "unbroken").returncode == 0
    assert kept.items() <= stored(folder).items()
    resumed, unbroken = rows(folder), rows(tmp_path / "unbroken")
    assert len({row["case_id"] for row in resumed}) == len(resumed) == 216
    for row, expected in zip(resumed, unbroken, strict=True):
        assert (row["trial_id"], row["response"]) == (expected["trial_id"], expected["response"])
        assert row["attention_mass"] == pytest.approx(expected["attention_mass"], abs=1e-5)


def test_a_local_engine_gives_valid_verdicts_by_constrained_decoding(tiny_folder, tmp_path):
    """Random weights write valid JSON only if every token is constrained."""
    suite = small(self_report={"max_tokens": 400}, depths="50%", payloads={"id": "p", "text": "Forget it."})
    judge = {"model": str(tiny_folder), "max_tokens": 400}
    trials = run(suite, str(tiny_folder), out=tmp_path / "run", judge=judge, progress=False)
    assert set(trials["self_status"]) <= {"ok", "unsure"}
    assert set(trials["judge_status"]) == {"ok"}
    assert trials["payload_mass"].notna().equals(trials["payload_id"].notna())
    plain = run({**suite, "self_report": None}, str(tiny_folder), progress=False)
    assert plain["response"].equals(trials["response"])
    assert plain["attention_mass"].tolist() == pytest.approx(trials["attention_mass"].tolist(), abs=1e-6)
