"""The command line, in processes of its own."""

import json
import subprocess
import sys

import jsonschema
import pytest
import yaml

from tests.support.commands import attnprobe, command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "gone.yaml", "-m", "smol-135m"], "Cannot read gone.yaml"),
        (["plan", "builtin", "-m", "smol"], "has no model 'smol'"),
        (["report", "."], "not a run folder"),
    ],
)
def test_bad_input_is_one_message_and_exit_2(tmp_path, arguments, message):
    result = attnprobe(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert message in result.stderr


def test_heavy_libraries_load_only_when_needed():
    script = (
        "import sys, attnprobe.cli; assert not {'torch', 'pandas', 'pydantic'} & set(sys.modules); "
        "from attnprobe import run, probe, explain; assert 'matplotlib' not in sys.modules; "
        "from attnprobe import compare, fix, report; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("name", ["suite", "models"])
def test_init_writes_the_schema_that_each_file_names(name, tmp_path):
    command("init", tmp_path / "new")
    text = (tmp_path / "new" / f"{name}.yaml").read_text()
    schema = tmp_path / "new" / text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    jsonschema.validate(yaml.safe_load(text), json.loads(schema.read_text()))
