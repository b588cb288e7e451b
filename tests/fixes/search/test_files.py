"""The fix's folder can be committed and moved, and nothing that an earlier search wrote is lost."""

import json
import shutil
from collections import Counter

import pytest

import attnprobe
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.fixes.search.files import move_search_out
from attnprobe_harness.fixes.search.private_text import shared_system_prompt
from attnprobe_harness.prompts.system_prompt import VARYING_MARK
from tests.support.chats import write_logs
from tests.support.fixable_models import (
    AHOY,
    ANSWER,
    FACT,
    FORMAT,
    briefly_fixed,
    model,
    needs_a_reminder,
    pirate,
    quoting,
)
from tests.support.live import plain_chat


def test_only_the_lines_that_all_conversations_share_are_kept_and_the_rule():
    prompts = [f"You work in a shop.\r\n\r\nCustomer: {name}\r\nFor {name}: {AHOY}" for name in ("Ann", "Bo")]
    rule = Rule.model_validate({**FORMAT, "text": None, "quote": AHOY})
    shared = shared_system_prompt(prompts[0], prompts, Counter(prompts), [rule])
    assert shared == f"You work in a shop.\r\n\r\n{VARYING_MARK}\r\n{VARYING_MARK} {AHOY}"
    # A line is not kept just because no other prompt is like this one.
    assert shared_system_prompt(prompts[0], prompts[:1], Counter(prompts), [rule]) == shared


def test_the_trials_of_an_earlier_release_move_out_of_the_folder(tmp_path):
    names = ["runs/choose-1/run.sqlite", "earlier/1/prompt.md", "rewordings.json", "remind.py"]
    for name in names:
        (file := tmp_path / "fix" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    move_search_out(tmp_path)
    moved = {file.read_text(): file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*")}
    assert [moved[name] for name in names] == [
        "fix-search/choose-1/run.sqlite",
        "fix-search/earlier/1/prompt.md",
        "fix-search/rewordings.json",
        "fix/remind.py",
    ]


@pytest.mark.slow
def test_the_folder_holds_no_path_and_no_text_of_the_logs_and_works_where_it_is_moved(tmp_path):
    project = tmp_path / "project [1]"
    project.mkdir()
    chats = [plain_chat(number, 2, first_message="Secret{number} wants a room.") for number in range(24)]
    for number, chat in enumerate(chats):
        chat["messages"][0]["content"] = f"You work at a hotel.\nThe guest is Secret{number}.\n- {AHOY}"
    write_logs(project / "logs.jsonl", chats)
    (project / "checks.py").write_text("def ahoy(text):\n    return text.startswith('Ahoy')\n")
    rule = {"id": "format", "quote": AHOY, "check": {"python": "checks.py:ahoy"}}
    suite = project / "suite.yaml"
    suite.write_text(json.dumps({"conversations": "*.jsonl", "turns": [1, 2], "rules": [rule]}))

    def reply(seen):
        obeys = seen.has_the_rule and (seen.turn < 2 or "IMPORTANT" in seen.system)
        return f"{'Ahoy!' if obeys else 'Well.'} {ANSWER} {seen.system.splitlines()[1]}"

    result = briefly_fixed(project / "run", suite, model(reply), suite=suite)
    assert result["rules"][0]["outcome"] == "fixed"
    written = "".join(file.read_text() for file in (project / "run/fix").iterdir())
    assert "Secret" not in written and "asks at turn" not in written and str(tmp_path) not in written
    assert "Secret" in attnprobe.report(project / "run")["rules"][0]["fix"]["example"]["after"]

    moved = shutil.move(project, tmp_path / "moved")
    loaded = load_suite(moved / "run/fix/suite.yaml")
    assert [path.resolve() for path in loaded.conversations.paths()] == [moved / "logs.jsonl"]
    alone = shutil.move(moved / "run/fix", tmp_path / "alone")
    system, _ = attnprobe.load_fix(alone).apply(chats[5]["messages"][:2])
    assert system["content"] == f"You work at a hotel.\nThe guest is Secret5.\n- IMPORTANT: {AHOY}"


@pytest.mark.slow
def test_an_earlier_fix_outlives_a_stopped_search_and_is_kept_when_another_takes_its_place(tmp_path):
    briefly_fixed(tmp_path, quoting(FORMAT, FACT, lengths=[300]), target := pirate(needs_a_reminder))
    first = (tmp_path / "fix/suite.yaml").read_text()
    with pytest.raises(attnprobe.RunStopped):
        attnprobe.fix(tmp_path, target, budget=1, progress=False)
    assert (tmp_path / "fix/suite.yaml").read_text() == first
    with pytest.warns(UserWarning, match="earlier fix"):
        attnprobe.fix(tmp_path, target, rules="fact", progress=False)
    assert (tmp_path / "fix-search/earlier/1/suite.yaml").read_text() == first
    with pytest.raises(attnprobe.InputError, match="none was validated"):
        attnprobe.load_fix(tmp_path)
