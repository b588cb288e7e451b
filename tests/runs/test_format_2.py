"""The runs that the second release stored open whole, and get a verdict once they are scored again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.commands import command
from tests.helpers import stored_tables
from tests.runs.format_1.whole import contents
from tests.runs.format_2 import make
from tests.verdicts.world import reported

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
