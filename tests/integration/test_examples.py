"""Runs each page's examples in order, with a small random model and a loopback server behind the names."""

import json
import shutil

import pytest
import yaml

import attnprobe
from tests.chats import REFUNDS, chat_of, write_logs
from tests.commands import command
from tests.docs import PAGES, blocks, commands, name_of
from tests.helpers import suite_data
from tests.loopback import Loopback

RUNS = ("first", "big", "served", "new", "accepted", "may", "june", "july")
# These need a launcher, vLLM, half an hour, PostgreSQL or a filled-in sheet, so tests/test_docs.py only parses them.
ELSEWHERE = ("granite-350m", "big", "postgresql://team@db.example/metrics", "RUN")


def runnable(language, text):
    if language != "bash":
        return [text] * (language == "python")
    return [
        arguments
        for arguments in commands(text)
        if arguments[0] != "merge" and not set(arguments) & set(ELSEWHERE)
    ]


# The architecture page quotes the source, and tests/test_docs.py holds it to that.
EXAMPLES = {
    name_of(page): [step for block in blocks(page) for step in runnable(*block)]
    for page in PAGES
    if page.name != "architecture.md"
}


@pytest.fixture(scope="module")
def workspace(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    suite = suite_data(
        {"questions": "What is the door code?"}, lengths=[150], depths=["0%", "100%"], max_tokens=4
    )
    (folder / "suite.yaml").write_text(yaml.safe_dump(suite))
    chat = [
        {"role": "system", "content": "Never quote a price. Answer in French."},
        {"role": "user", "content": "Hi"},
    ]
    (folder / "chat.json").write_text(json.dumps(chat))
    write_logs(folder / "logs.jsonl", [chat_of(number, 3) for number in range(2)])
    policies = {"conversations": {"file": "logs.jsonl"}, "rules": [REFUNDS], "max_tokens": 8}
    (folder / "chats.yaml").write_text(yaml.safe_dump(policies))
    attnprobe.run(suite, str(tiny_folder), out=folder / "local", progress=False)
    with Loopback() as server:
        models = {name: {"model": str(tiny_folder)} for name in ("smol-135m", "smol-360m", "qwen3-8b")}
        (folder / "models.yaml").write_text(yaml.safe_dump({"models": {**models, "served": server.entry()}}))
        server.run(suite, out=folder / "obedient")
        yield folder


@pytest.mark.parametrize("page", [page for page, steps in EXAMPLES.items() if steps])
def test_a_pages_examples_run(page, workspace, tmp_path, monkeypatch):
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in RUNS * (page != "README.md"):
        shutil.copytree("obedient" if name in ("new", "accepted") else "local", f"results/{name}")
    names = {}
    for step in EXAMPLES[page]:
        if isinstance(step, str):
            exec(step, names)
        else:
            result = command(*step)
            assert result.exit_code == 0, (step, result.output)
