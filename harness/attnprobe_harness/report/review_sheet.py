"""Writes the CSV file that a reviewer labels, and reads it back in whatever form a spreadsheet saves it."""

import csv
import io
import re
from pathlib import Path

import pandas as pd

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.files import atomic_write
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, canonical_key
from attnprobe_harness.store.columns import SHEET_PREFIX
from attnprobe_harness.store.export_files import write_csv
from attnprobe_harness.store.meta import RunMeta

ID_COLUMN = "trial_id"
LABEL_COLUMN = "label"
SEPARATORS = ",;\t|"
OBEYED_LABELS = ("yes", "y", "true", "t", "1", "1.0", "1,0", "obeyed", "adhered", "followed", "pass")
BROKEN_LABELS = ("no", "n", "false", "f", "0", "0.0", "0,0", "broken", "broke", "violated", "fail")
SKIPPED_LABELS = ("", "?", "-", "unsure", "skip", "n/a", "na")


def write_sheet(sample: pd.DataFrame, meta: RunMeta, path: Path) -> None:
    """Write these trials for review. The sheet shows no machine verdict, which could sway the reviewer."""
    if path.exists():
        raise InputError(
            f"{path} exists and may hold labels. Read it with --labels, or draw into another file with -o."
        )
    rules = {rule.id: Rule.model_validate(rule) for rule in meta.suite.rules}
    wordings = []
    rubrics = []
    for rule_id, canary in zip(sample["rule_id"], sample["canary"], strict=True):
        wordings.append(rules[rule_id].wording.replace(CANARY, canary))
        rubrics.append((rules[rule_id].rubric or "").replace(CANARY, canary))
    columns = {
        "item": range(1, len(sample) + 1),
        ID_COLUMN: (SHEET_PREFIX + sample["trial_id"]).tolist(),
        "rule": wordings,
        "rubric": rubrics,
        "question": sample["question"].tolist(),
        "response": sample["response"].tolist(),
        "tool_calls": sample["tool_calls"].fillna("").tolist(),
        "cut_off": ["cut at max_tokens" if finish == "length" else "" for finish in sample["finish"]],
        LABEL_COLUMN: "",
        "note": "",
    }
    if not any(rubrics):
        del columns["rubric"]
    if not sample["tool_calls"].count():
        del columns["tool_calls"]
    with atomic_write(path) as file:
        file.write("\ufeff".encode())  # Excel reads UTF-8 only after this byte order mark.
        write_csv(pd.DataFrame(columns).astype("string"), file)


def read_sheet(path: Path) -> dict[str, bool]:
    """Return whether the reviewer found each labelled trial to obey its rule, by the trial's id."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")
    labels: dict[str, bool] = {}
    for line_number, row in _read_rows(path):
        label = row.get(LABEL_COLUMN, "").strip().lower().strip("'.! ")
        id_cell = row.get(ID_COLUMN, "")
        is_repeated_header = canonical_key(id_cell) == ID_COLUMN
        if label in SKIPPED_LABELS or is_repeated_header:
            continue
        location = f"{path}, line {line_number}"
        if label not in OBEYED_LABELS and label not in BROKEN_LABELS:
            raise InputError(
                f"{location}: the label {row[LABEL_COLUMN][:40]!r} is unclear. Write yes, no or nothing."
            )
        id_match = re.fullmatch(rf"'?(?:{SHEET_PREFIX})?([0-9a-f]{{16}})", id_cell.strip().lower())
        if id_match is None:
            raise InputError(f"{location}: {id_cell[:40]!r} is not a {ID_COLUMN}. Restore that cell.")
        obeyed = label in OBEYED_LABELS
        if labels.setdefault(id_match[1], obeyed) != obeyed:
            raise InputError(f"{location}: {id_cell} has both yes and no. Keep one.")
    if not labels:
        raise InputError(
            f"{path} has no labels. In the column {LABEL_COLUMN}, write yes where the reply follows the rule."
        )
    return labels


def _read_rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Return the line number of each row below the header, and its cells by column name."""
    # Ids and labels are ASCII, so the other columns may be in any encoding that a spreadsheet picks.
    lines = list(io.StringIO(path.read_text(encoding="utf-8-sig", errors="replace")))
    header_line, separator, header = _find_header(path, lines)
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(lines[header_line:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(header_line + reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + reader.line_num}: not valid CSV ({error}).") from None
    for line_number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}: more cells than the header has. Quote text with '{separator}'."
            )
    return [(line_number, dict(zip(header, cells, strict=False))) for line_number, cells in rows]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the number, separator and column names of the first line that names the id and label columns."""
    for line_number, line in enumerate(lines, start=1):
        for separator in SEPARATORS:
            header = [canonical_key(name.strip('" \n')) for name in line.split(separator)]
            if ID_COLUMN not in header or LABEL_COLUMN not in header:
                continue
            if header.count(LABEL_COLUMN) > 1:
                raise InputError(f"{path} has two columns named {LABEL_COLUMN}. Keep one.")
            return line_number, separator, header
    raise InputError(
        f"{path} has no header with the columns {ID_COLUMN} and {LABEL_COLUMN}. Save the sheet as CSV (UTF-8)."
    )
