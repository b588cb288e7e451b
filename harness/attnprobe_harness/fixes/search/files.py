"""Writes the files with which a user applies a fix: the new prompt, its diff, and the suite that `load_fix` reads."""

import glob
import os
import warnings
from contextlib import suppress
from difflib import unified_diff
from pathlib import Path
from typing import Any

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.files import atomic_write
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.result import (
    FIX_FILE,
    FIX_FOLDER,
    FIXED_SUITE_FILE,
    SEARCH_FOLDER,
    FixResult,
    write_fix,
)
from attnprobe_harness.parsing.yaml_writing import readable_yaml

PROMPT_FILE = "prompt.md"
DIFF_FILE = "prompt.diff"
ALL_FIX_FILES = (FIX_FILE, PROMPT_FILE, DIFF_FILE, FIXED_SUITE_FILE)
ARCHIVE_FOLDER = "earlier"

SUITE_HEAD = (
    "# The run's suite, with the fix under `fixes`. attnprobe.load_fix applies it, and `run` tests it.\n"
)
# These keys of a suite are written even at their defaults, because those defaults depend on other keys.
ALWAYS_WRITTEN = ("name", "moves", "max_tokens", "turns", "seed", "repeats")


def prompt_diff(before: str, after: str) -> str:
    """Return the unified diff between two system prompts."""
    old_lines = f"{before}\n".splitlines(keepends=True)
    new_lines = f"{after}\n".splitlines(keepends=True)
    return "".join(unified_diff(old_lines, new_lines, "before/prompt.md", "after/prompt.md"))


def move_search_out(run: Path) -> None:
    """Move what an earlier release's search kept in the fix's folder into the search's own."""
    old, new = run / FIX_FOLDER, run / SEARCH_FOLDER
    for path in (*old.glob("runs/*"), *old.glob(ARCHIVE_FOLDER), *old.glob("rewordings.json")):
        if not (new / path.name).exists():
            new.mkdir(exist_ok=True)
            path.rename(new / path.name)
    with suppress(OSError):
        (old / "runs").rmdir()


def archive_earlier_fix(run: Path) -> Path:
    """Move the files of the run's current fix into a new numbered folder, and return that."""
    earlier = run / SEARCH_FOLDER / ARCHIVE_FOLDER
    archive = earlier / str(len(list(earlier.glob("*"))) + 1)
    archive.mkdir(parents=True, exist_ok=True)
    for name in (*ALL_FIX_FILES, "remind.py"):  # An earlier release wrote that one too.
        if (run / FIX_FOLDER / name).exists():
            (run / FIX_FOLDER / name).replace(archive / name)
    return archive


def write_fix_files(run: Path, result: FixResult, fixed_suite: Suite | None, prompt: str, diff: str) -> None:
    """Write fix.json and, if there is a `fixed_suite`, the files that apply its fixes.

    An earlier fix is archived first if any of those files differs, since the user may have edited it.
    """
    folder = run / FIX_FOLDER
    texts: dict[str, str] = {}
    if fixed_suite:
        texts = {PROMPT_FILE: prompt, DIFF_FILE: diff, FIXED_SUITE_FILE: _suite_yaml(fixed_suite, folder)}
    earlier = (
        file for name in (PROMPT_FILE, DIFF_FILE, FIXED_SUITE_FILE) if (file := folder / name).exists()
    )
    if any(file.name not in texts or file.read_bytes() != texts[file.name].encode() for file in earlier):
        archive = archive_earlier_fix(run)
        warnings.warn(
            f"This result takes the place of an earlier fix, whose files are now in {archive}.", stacklevel=2
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        with atomic_write(folder / name) as output:
            output.write(text.encode())
    write_fix(folder, result)


def _with_relative_paths(data: Any, folder: Path, key: str = "") -> Any:
    """Return a suite's data with each path and pattern as seen from the folder."""
    if isinstance(data, dict):
        # A tool's schema is passed on as it is, whatever its keys are called.
        return {
            name: value if name == "tools" else _with_relative_paths(value, folder, name)
            for name, value in data.items()
        }
    if isinstance(data, list):
        return [_with_relative_paths(item, folder, key) for item in data]
    if key not in ("file", "files", "python") or not (isinstance(data, str) and Path(data).is_absolute()):
        return data
    # A pattern's folders are escaped. A path may have gone through a link, which ".." would not lead back through.
    start = glob.escape(str(folder.resolve())) if key == "files" else folder.resolve()
    return Path(os.path.relpath(Path(data).parent.resolve() / Path(data).name, start)).as_posix()


def _suite_yaml(suite: Suite, folder: Path) -> str:
    """Return the suite as the text of a YAML file in that folder, without most keys that are at their defaults."""
    complete = suite.as_data()
    non_default = suite.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    data: dict[str, Any] = {
        key: non_default.get(key, value)
        for key, value in complete.items()
        if key in non_default or key in ALWAYS_WRITTEN
    }
    for entry in data["fixes"]:
        for key in entry.keys() & FIXES.keys():
            entry[key] = FIXES[key].short_form(entry[key])
    return SUITE_HEAD + readable_yaml(_with_relative_paths(data, folder))
