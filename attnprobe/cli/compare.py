"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.options import Judge, MaxCost, Models, listed
from attnprobe.cli.output import INCOMPLETE, resumable, say


def compare(
    model: Annotated[list[str], typer.Option("--model", "-m", help="Give it once for each model.")],
    suite: Annotated[
        str, typer.Option(metavar="FILE", help="A suite of your own, or standard-v1.")
    ] = "standard",
    tokens: Annotated[
        str | None, typer.Option("--budget", metavar="1m", help="The most prompt tokens for each model.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="[default: results/SUITE-A-vs-B]")
    ] = None,
    lengths: Annotated[
        str | None, typer.Option(metavar="1k,8k", help="[default: up to the shortest window]")
    ] = None,
    models: Models = None,
    judge: Judge = None,
    max_cost: MaxCost = None,
) -> None:
    """Rank models by how well they keep rules in long prompts."""
    from rich.console import Console

    from attnprobe.api.compare import prepare_comparison, run_comparison
    from attnprobe_harness.compare.output import ranking_table, write_ranking
    from attnprobe_harness.parsing.numbers import token_count
    from attnprobe_harness.report.write import PAGE
    from attnprobe_harness.runs.budget import Budget

    budget = Budget(max_cost)
    say("Planning the draws. With long windows that takes a few minutes.")
    contest = prepare_comparison(
        model, suite, token_count("--budget", tokens), listed(lengths), models, judge
    )
    folder = out or contest.default_folder
    for note in contest.notes:
        say(f"Note: {note}")
    say(
        f"Comparing {len(model)} models on {contest.suite_name} into {folder}: at most {contest.draws:,} draws and "
        f"{contest.tokens:,} prompt tokens each."
    )
    with resumable(folder, budget):
        ranked = run_comparison(contest, folder, budget, announce=say)
    Console(highlight=False).print(ranking_table(ranked))
    for caution in ranked.cautions:
        say(caution)
    write_ranking(folder, ranked)
    say(f"Wrote {folder / PAGE}, with summary.json and figures beside it.")
    if ranked.errors:
        raise typer.Exit(INCOMPLETE)
