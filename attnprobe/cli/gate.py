"""`gate`: an exit code for CI."""

from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.options import Run, ScorerName, ScorerOption, share
from attnprobe.cli.output import EXCEEDED, INCOMPLETE, say
from attnprobe.cli.results import read

EXIT_CODES = {"passed": 0, "failed": EXCEEDED, "undecided": INCOMPLETE}


def gate(
    run: Run,
    max_dilution: Annotated[float | None, share("The highest dilution score of a rule.")] = None,
    max_cell: Annotated[
        float | None, share("The highest vulnerability of one cell.  [default: 0.5 with --max-dilution]")
    ] = None,
    min_adherence: Annotated[
        float | None, share("The lowest adherence of a rule, on average and in each cell.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Fail if significantly worse than this run.")
    ] = None,
    max_drop: Annotated[
        float | None, share("With --baseline, a larger fall that may be chance is undecided.  [default: 10%]")
    ] = None,
    strict: Annotated[
        bool, typer.Option(help="A pass needs evidence. With --no-strict, the thresholds alone decide.")
    ] = True,
    rule: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="May be repeated.  [default: all]")
    ] = None,
    scorer: ScorerOption = ScorerName.CHECK,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Markdown summary.")] = None,
    webhook: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="ATTNPROBE_WEBHOOK", show_envvar=True, help="Post the result to Slack."
        ),
    ] = None,
    max_overreach: Annotated[
        float | None, share("The highest share of counter-questions that a rule fires on.")
    ] = None,
    min_length: Annotated[
        str | None, typer.Option(metavar="32k", help="The length to which a rule must hold at every depth.")
    ] = None,
) -> None:
    """Exit 0 if every rule holds or meets your thresholds, 1 if one fails, and 3 if the trials cannot tell."""
    from attnprobe_harness.analysis.scorers import scored_by
    from attnprobe_harness.gate.decision import gate
    from attnprobe_harness.gate.formats import as_junit, as_markdown, as_slack, as_text
    from attnprobe_harness.gate.text import gate_text
    from attnprobe_harness.gate.webhook import check_address, post
    from attnprobe_harness.parsing.numbers import token_count

    if webhook := (webhook or "").strip():
        check_address(webhook)
    tables = scored_by(read(run), scorer.value)
    earlier = scored_by(read(baseline), scorer.value) if baseline else None
    limits = {
        "max_dilution": max_dilution,
        "max_cell": max_cell,
        "min_adherence": min_adherence,
        "max_overreach": max_overreach,
    }
    limits["min_length"] = token_count("--min-length", min_length)
    result = gate_text(gate(tables, limits, earlier, rule or (), max_drop, strict), tables, earlier)
    print(as_text(result), flush=True)
    for path, contents in ((junit, as_junit(result)), (markdown, as_markdown(result).encode())):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
    if webhook and (problem := post(webhook, as_slack(result))):
        say(f"Warning: the webhook did not take the result ({problem}).")
    raise typer.Exit(EXIT_CODES[result.outcome])
