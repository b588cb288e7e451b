"""The package as users get it: from a wheel and from git, away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support.docs import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_makes_a_report(source, tiny_folder, tmp_path):
    def run(*command, **settings):
        return subprocess.run(
            command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **settings
        )

    pip, site, wanted = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (wanted,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, wanted)
    installed = {**os.environ, "PYTHONPATH": str(site)}
    homes = "import attnprobe, attnprobe_harness; print(attnprobe.__file__, attnprobe_harness.__file__)"
    assert run(sys.executable, "-c", homes, env=installed).stdout.count(str(site)) == 2
    run(site / "bin/attnprobe", "init", env=installed)
    run(site / "bin/attnprobe", "run", "suite.yaml", "-m", tiny_folder, "--out", "run", env=installed)
    assert "greeting" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
