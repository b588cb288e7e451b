"""Decides whether a run is good enough to release, and passes that result on to CI."""

from collections.abc import Sequence
from pathlib import Path

from attnprobe.api.options import parse_tokens_option
from attnprobe.api.results import read_run
from attnprobe_harness.analysis.scorers import scored_by
from attnprobe_harness.gate.decision import gate
from attnprobe_harness.gate.outputs import (
    as_junit,
    as_markdown,
    as_slack,
    post_to_webhook,
    require_webhook_url,
)
from attnprobe_harness.gate.text import GateText, gate_text


def gate_folder(
    folder: Path,
    *,
    scorer: str,
    rules: Sequence[str],
    baseline: Path | None,
    strict: bool,
    max_dilution: float | None,
    max_cell: float | None,
    min_adherence: float | None,
    max_overreach: float | None,
    min_length: str | None,
    max_drop: float | None,
) -> GateText:
    """Test a run against thresholds and an earlier run, and return the outcome with a line on each criterion.

    The arguments are the options of `attnprobe gate`. A threshold of None is not set, and no `rules` means all.
    """
    tables = scored_by(read_run(folder), scorer)
    baseline_tables = scored_by(read_run(baseline), scorer) if baseline else None
    thresholds = {
        "max_dilution": max_dilution,
        "max_cell": max_cell,
        "min_adherence": min_adherence,
        "max_overreach": max_overreach,
        "min_length": parse_tokens_option(min_length, "--min-length"),
    }
    criteria = gate(tables, thresholds, baseline_tables, rules, max_drop, strict)
    return gate_text(criteria, tables, baseline_tables)


def write_gate_files(result: GateText, junit: Path | None, markdown: Path | None) -> None:
    """Write the result as JUnit XML and as Markdown, to whichever of the two paths are given."""
    for path, contents in ((junit, as_junit(result)), (markdown, as_markdown(result).encode())):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)


def parse_webhook(option: str | None) -> str | None:
    """Return the webhook's URL once it is checked, or None if it is blank, as an unset secret in CI is."""
    url = (option or "").strip()
    if not url:
        return None
    require_webhook_url(url)
    return url


def post_gate_result(result: GateText, url: str) -> str | None:
    """Post the result to a Slack webhook. Return what went wrong, or None if it was accepted."""
    return post_to_webhook(url, as_slack(result))
