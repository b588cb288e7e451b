"""What docs/architecture.md and CONTRIBUTING.md promise to someone who adds to the code."""

import re
import subprocess
import sys
from dataclasses import replace

import attnprobe
from attnprobe_harness.fillers import FILLERS
from attnprobe_harness.fillers.documents import DocumentSource
from attnprobe_harness.trials.arms import ARMS, Arm
from tests.support.docs import ROOT, blocks
from tests.support.sweeps import Scripted, small, sweep

GUIDES = [ROOT / "docs/architecture.md", ROOT / "CONTRIBUTING.md"]


def test_no_package_but_the_store_reaches_the_database():
    """import-linter sees imports, and a run folder hands out its connection without one."""
    files = [*ROOT.glob("attnprobe/**/*.py"), *ROOT.glob("harness/**/*.py")]
    reaching = [
        file for file in files if re.search(r"(?<!export)\.database\b|run\.(insert|meta)\(", file.read_text())
    ]
    assert reaching and [file for file in reaching if "store" not in file.relative_to(ROOT).parts] == []


def test_the_examples_are_the_products_own_code():
    source = "".join(file.read_text() for file in ROOT.glob("harness/**/*.py"))
    examples = [text for page in GUIDES for language, text in blocks(page) if language == "python"]
    # The formatter dedents a method that stands alone in a page, so white space is not compared.
    words = " ".join(source.split())
    assert len(examples) >= 4 and [text for text in examples if " ".join(text.split()) not in words] == []


def test_every_file_and_name_that_the_guides_mention_exists():
    files = [
        file
        for folder in ("attnprobe", "harness", "tests", "scripts")
        for file in ROOT.glob(f"{folder}/**/*.*")
    ]
    words = set(re.findall(r"\w+", "".join(file.read_text() for file in files if file.suffix == ".py")))
    mentioned = re.findall(r"`([\w./]+)`", "".join(page.read_text() for page in GUIDES))
    paths = [name for name in mentioned if name.endswith((".py", ".sql", ".sh"))]
    assert [path for path in paths if not any(file.as_posix().endswith(f"/{path}") for file in files)] == []
    assert [name for name in mentioned if name.isidentifier() and name not in words] == []


def test_a_users_own_harness_hides_nothing(tmp_path):
    (tmp_path / "harness.py").write_text("raise SystemExit('imported by mistake')")
    subprocess.run([sys.executable, "-c", "import attnprobe; attnprobe.run"], cwd=tmp_path, check=True)


def test_a_new_arm_is_a_class_and_a_line(tmp_path, monkeypatch):
    class Urged(Arm):
        placed, heading, column = "in each cell", "Adherence when urged", "urged"

        def change_prompt(self, prompt_spec):
            return replace(prompt_spec, before_question="Mind the rule!")

    monkeypatch.setitem(ARMS, "urged", Urged("urged"))
    backend = Scripted(
        lambda request: ("Yes" if "Mind the rule!" in str(request.prompt.messages) else "No", "stop")
    )
    trials = sweep(tmp_path, small({"check": {"contains": "Yes"}}), backend).trials
    assert trials["adhered"].tolist() == (trials["arm"] == "urged").tolist()
    assert (trials["arm"] == "urged").sum() == 4
    assert attnprobe.report(tmp_path)["rules"][0]["adherence"]["value"] == 0
    assert "Adherence when urged" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_new_filler_is_a_class_and_a_line(tmp_path, monkeypatch):
    class Counting(DocumentSource):
        def read(self, files):
            return [f"Then came number {n}." for n in range(200)]

    monkeypatch.setitem(FILLERS, "counting", Counting)
    backend = Scripted()
    assert sweep(tmp_path, small(filler="counting"), backend).complete
    assert backend.requests[-1].prompt.messages[0]["content"].count("Then came number") > 20


def test_no_test_or_benchmark_imports_a_test():
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("scripts/**/*.py")]
    imported = {
        name for file in files for name in re.findall(r"(?m)^ *from (tests\S*) import", file.read_text())
    }
    assert imported and [name for name in imported if not name.startswith("tests.support")] == []
