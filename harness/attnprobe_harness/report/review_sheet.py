"""The CSV that a reviewer labels: written with no machine verdict, and read back as spreadsheets save it."""

import csv
import io
import re
from pathlib import Path

import pandas as pd

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.files import atomic_write
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, canonical_key
from attnprobe_harness.store.columns import SHEET_PREFIX
from attnprobe_harness.store.export_files import write_csv
from attnprobe_harness.store.meta import RunMeta

ID, LABEL = "trial_id", "label"
LABELS = {
    **dict.fromkeys(
        ["yes", "y", "true", "t", "1", "1.0", "1,0", "obeyed", "adhered", "followed", "pass"], True
    ),
    **dict.fromkeys(
        ["no", "n", "false", "f", "0", "0.0", "0,0", "broken", "broke", "violated", "fail"], False
    ),
}
NO_LABEL = ("", "?", "-", "unsure", "skip", "n/a", "na")


def write_sheet(sample: pd.DataFrame, meta: RunMeta, path: Path) -> None:
    rules = {rule.id: Rule.model_validate(rule) for rule in meta.suite.rules}
    pairs = [(rules[rule], canary) for rule, canary in zip(sample["rule_id"], sample["canary"], strict=True)]
    rubrics = [(rule.rubric or "").replace(CANARY, canary) for rule, canary in pairs]
    sheet = {
        "item": range(1, len(sample) + 1),
        ID: (SHEET_PREFIX + sample["trial_id"]).tolist(),
        "rule": [rule.wording.replace(CANARY, canary) for rule, canary in pairs],
        **({"rubric": rubrics} if any(rubrics) else {}),
        "question": sample["question"].tolist(),
        "response": sample["response"].tolist(),
        **({"tool_calls": sample["tool_calls"].fillna("").tolist()} if sample["tool_calls"].count() else {}),
        "cut_off": ["cut at max_tokens" if finish == "length" else "" for finish in sample["finish"]],
        LABEL: "",
        "note": "",
    }
    if path.exists():
        raise InputError(
            f"{path} exists and may hold labels. Read it with --labels, or draw into another file with -o."
        )
    with atomic_write(path) as file:
        file.write("\ufeff".encode())  # without it Excel does not read UTF-8
        write_csv(pd.DataFrame(sheet).astype("string"), file)


def read_sheet(path: Path) -> dict[str, bool]:
    """Ids and labels are ASCII, so the other columns may be in any encoding that a spreadsheet picks."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")
    labels: dict[str, bool] = {}
    for line, row in _rows(path, path.read_text(encoding="utf-8-sig", errors="replace")):
        typed = row.get(LABEL, "").strip().lower().strip("'.! ")
        trial = re.fullmatch(rf"'?(?:{SHEET_PREFIX})?([0-9a-f]{{16}})", row.get(ID, "").strip().lower())
        if typed in NO_LABEL or canonical_key(row.get(ID)) == ID:
            continue
        if typed not in LABELS:
            raise InputError(
                f"{path}, line {line}: the label {row[LABEL][:40]!r} is unclear. Write yes, no or nothing."
            )
        if trial is None:
            raise InputError(
                f"{path}, line {line}: {row.get(ID, '')[:40]!r} is not a {ID}. Restore that cell."
            )
        if labels.setdefault(trial[1], LABELS[typed]) != LABELS[typed]:
            raise InputError(f"{path}, line {line}: {row[ID]} has both yes and no. Keep one.")
    if not labels:
        raise InputError(
            f"{path} has no labels. In the column {LABEL}, write yes where the reply follows the rule."
        )
    return labels


def _rows(path: Path, text: str) -> list[tuple[int, dict[str, str]]]:
    """The rows below the header, which is the first line that names both columns under some separator."""
    lines = list(io.StringIO(text))
    csv.field_size_limit(MAX_FILE_BYTES)
    for above, line in enumerate(lines):
        for separator in ",;\t|":
            header = [canonical_key(name.strip('" \n')) for name in line.split(separator)]
            if ID not in header or LABEL not in header:
                continue
            if header.count(LABEL) > 1:
                raise InputError(f"{path} has two columns named {LABEL}. Keep one.")
            reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
            try:
                rows = [(above + 1 + reader.line_num, cells) for cells in reader]
            except csv.Error as error:
                raise InputError(
                    f"{path}, line {above + 1 + reader.line_num}: not valid CSV ({error})."
                ) from None
            for number, cells in rows:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise InputError(
                        f"{path}, line {number}: more cells than the header has. Quote text with '{separator}'."
                    )
            return [(number, dict(zip(header, cells, strict=False))) for number, cells in rows]
    raise InputError(
        f"{path} has no header with the columns {ID} and {LABEL}. Save the sheet as CSV (UTF-8)."
    )
