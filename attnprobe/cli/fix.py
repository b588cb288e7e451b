"""`fix`."""

from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.options import Judge, MaxCost, Models, Run, SweptModel
from attnprobe.cli.output import EXCEEDED, INCOMPLETE, resumable, say
from attnprobe.cli.report import present
from attnprobe.cli.results import read
from attnprobe_harness.errors import RunStopped


def fix(
    run: Run,
    rule: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="May be repeated.  [default: all]")
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--try", metavar="FILE", help="A whole system prompt of your own; may be repeated."),
    ] = None,
    rewriter: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model that rewords the rule, for you to approve.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Approve every rewording.")] = False,
    steer: Annotated[
        bool, typer.Option("--steer", help="Try steering attention too. Needs open weights.")
    ] = False,
    tokens: Annotated[
        str | None, typer.Option("--budget", metavar="2m", help="Stop before sending more prompt tokens.")
    ] = None,
    max_cost: MaxCost = None,
    model: SweptModel = None,
    judge: Judge = None,
    suite: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The run's suite, which a Python check needs.")
    ] = None,
    models: Models = None,
) -> None:
    """Find a change that brings a lost rule back, and prove it on fresh trials."""
    from attnprobe.api.fixing import FixRequest, fix_folder
    from attnprobe_harness.parsing.numbers import token_count
    from attnprobe_harness.runs.budget import Budget

    def approve(rule_id: str, wording: str) -> bool | None:
        say(f"\nA rewording of {rule_id}:\n\n{wording}\n")
        try:
            return yes or typer.confirm("Does it mean the same, and may it be tried?", err=True)
        except typer.Abort as abort:
            if isinstance(abort.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            say("\nThere is no terminal to ask in. --yes approves them all.")
            return None

    budget = Budget(max_cost, token_count("--budget", tokens))
    request = FixRequest(rule, files or (), steer, model, rewriter, approve, judge, suite, models)
    with resumable(run, budget):
        try:
            result = fix_folder(run, request, budget, say)
        except RunStopped:
            present(run, read(run), in_full=("fix",))
            raise
    present(run, read(run), in_full=("fix",))
    if result.complete and any(one.holds is False for one in result.rules):
        raise typer.Exit(EXCEEDED)
    if not result.complete or not all(one.holds for one in result.rules):
        raise typer.Exit(INCOMPLETE)
