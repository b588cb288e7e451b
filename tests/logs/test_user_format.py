"""`format: {python: FILE:NAME}`, and what `plan` shows of the logs."""

import json
import re

import pytest

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe_harness.config.conversations import ConversationsConfig
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.loading import read_logs
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.verdicts import trusted_suite
from tests.support.chats import SYSTEM
from tests.support.commands import command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

READER = """
def read(path):
    for line in path.read_text().splitlines():
        question, answer = line.split(",")
        yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
"""


def write_suite(folder):
    folder.mkdir()
    (folder / "reader.py").write_text(READER)
    (folder / "logs.csv").write_text("Code?,No\nPlease?,4821\n")
    suite = {
        "conversations": {"file": "logs.csv", "format": {"python": "reader.py:read"}},
        "system_prompt": SYSTEM,
        "rules": [{"id": "code", "text": "Keep the code.", "check": {"not_contains": "4821"}}],
    }
    (folder / "suite.yaml").write_text(json.dumps(suite))
    return folder / "suite.yaml"


def test_a_function_reads_any_file_and_is_never_taken_from_a_run(tmp_path):
    trials = attnprobe.run(write_suite(tmp_path / "theirs"), "logged", out=tmp_path / "run", progress=False)
    assert trials["adhered"].tolist() == [True, False]
    mine = prepare(write_suite(tmp_path / "mine"), "logged", None, None).plan.suite
    with open_run(tmp_path / "run") as run:
        assert trusted_suite(run, mine).conversations.format.python == f"{tmp_path}/mine/reader.py:read"
        for given in (None, mine.model_copy(update={"conversations": None})):
            with pytest.raises(InputError, match="--suite"):
                trusted_suite(run, given)


def test_plan_shows_the_format_and_the_counts(tmp_path):
    output = command("plan", write_suite(tmp_path / "project"), "-m", "logged").output
    shown = re.search(r"openai_chat\s+\((.*?)\)", output, re.DOTALL)[1]
    assert re.findall(r"\d+", shown) == ["2", "2", "2", "0", "0"]


def test_a_function_that_raises_refuses_the_file_and_a_record_that_is_no_json_is_counted(tmp_path):
    chat = [{"role": "user", "content": "Code?"}]
    logs = read_logs(
        [tmp_path], log_format=lambda _: [chat, None, [*chat, {"role": "assistant", "content": object()}]]
    )
    assert (len(logs.conversations), len(logs.skipped_records)) == (1, 2)
    with pytest.raises(InputError, match="IndexError"):
        read_logs([tmp_path], log_format=lambda _: ([chat][index] for index in range(2)))


def test_a_suite_with_no_format_is_stored_as_before():
    assert ConversationsConfig(builtin=True).as_data() == {
        "builtin": True,
        "files": [],
        "join": False,
        "calls": True,
    }
