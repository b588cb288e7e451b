"""Finds the examples in the README and the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *ROOT.glob("results/study/*.md"),
]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Each one's language and text."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"))


def commands(text):
    """The arguments of each attnprobe command."""
    found = re.findall(r"(?:^|[ (])attnprobe ([a-z].*)", text, re.MULTILINE)
    return [shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "0"), comments=True) for line in found]
