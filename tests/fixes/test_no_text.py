"""A run remembers `report --no-text`, so no later command writes the messages back into its report."""

import json

import pytest

import attnprobe
from tests.support.chats import chat_of, chat_suite
from tests.support.commands import command
from tests.support.fixable_models import served, suite_of, when_reminded


def holds(folder, text):
    return any(text in (folder / name).read_text() for name in ("report.html", "summary.json"))


def logged_run(tmp_path, name="run"):
    (suite := tmp_path / "suite.yaml").write_text(json.dumps(chat_suite(tmp_path, [chat_of(0, 1, [1])])))
    attnprobe.run(suite, "logged", out=tmp_path / name, progress=False)
    return tmp_path / name


def test_the_choice_lasts_until_text_is_asked_for(tmp_path):
    run = logged_run(tmp_path)
    for options, shown in [(["--no-text"], False), ([], False), (["--text"], True), ([], True)]:
        assert command("report", run, "--figures", 0, *options).exit_code == 0
        assert holds(run, "Secret") == shown


@pytest.mark.slow
def test_no_command_writes_the_text_back(tmp_path):
    run, other = logged_run(tmp_path), logged_run(tmp_path, "other")
    attnprobe.report(run, no_text=True)
    attnprobe.report(run)
    assert not holds(run, "Secret")
    for folder, arguments in [
        (run, ["run", tmp_path / "suite.yaml", "-m", "logged", "--out", run]),
        (run, ["score", run]),
        (tmp_path / "copy", ["report", run, "--out", tmp_path / "copy"]),
        (other / "comparison", ["report", run, other]),
        (tmp_path / "joined", ["merge", run, other, "--out", tmp_path / "joined"]),
    ]:
        (folder / "report.html").unlink(missing_ok=True)
        command(*arguments)
        assert not holds(folder, "Secret") and not holds(folder, "Never issue"), arguments
    with pytest.raises(attnprobe.InputError, match="Name a file for it with -o"):
        command("review", run)


@pytest.mark.slow
def test_fix_does_not_write_the_text_back(server, tmp_path):
    fix, run = served(server, tmp_path, when_reminded, suite_of(lengths=[300])), tmp_path / "run"
    command("report", run, "--no-text", "--figures", 0)
    assert fix().exit_code == 0
    assert not holds(run, "Is it raining") and not holds(run, "Always start")
    assert "Is it raining" not in (run / "fix/fix.json").read_text()
    assert "Always start" in (run / "fix/prompt.md").read_text()
    command("report", run, "--text", "--figures", 0)
    assert holds(run, "Is it raining")
