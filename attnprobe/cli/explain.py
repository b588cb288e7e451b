"""`explain`: interventions, and a verdict on whether lost attention is the cause."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnprobe.cli.options import Models, Run, ShardOption, SweptModel
from attnprobe.cli.output import INCOMPLETE, print_fields, resumable, say
from attnprobe.cli.report import present
from attnprobe_harness.explain.settings import CELLS, DOSES, Settings

if TYPE_CHECKING:
    from attnprobe_harness.explain.planner import Cost

DEFAULT_DOSES = ", ".join(f"{dose:g}" for dose in DOSES)


def explain(
    run: Run,
    model: SweptModel = None,
    rule: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="May be repeated.  [default: all]")
    ] = None,
    cells: Annotated[int, typer.Option(metavar="N", help="A rule's worst cells to explain.")] = CELLS,
    dose: Annotated[
        list[float] | None,
        typer.Option(metavar="B", help=f"A bias; may be repeated.  [default: {DEFAULT_DOSES}]"),
    ] = None,
    heads: Annotated[
        int | None, typer.Option(metavar="K", help="Top heads to test.  [default: 5% of them]")
    ] = None,
    suite: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The run's suite, which a Python check needs.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what it would cost, and stop.")] = False,
    models: Models = None,
    shard_option: ShardOption = None,
) -> None:
    """Test by intervention whether lost attention is why a rule fails."""
    from attnprobe.api.follow_up import explain_folder
    from attnprobe.cli.launcher import claim_shard, say_shard_ended

    settings, shard = Settings.of(rule, cells, dose, heads), claim_shard(shard_option)
    with resumable(run):
        announce = _print_cost if dry_run else _say_cost
        tables = explain_folder(run, model, models, suite, settings, shard, dry_run, announce)
    if dry_run:
        return
    if shard:
        say_shard_ended(shard, run)
    elif not all(found.complete for found in present(run, tables, in_full=("why",))):
        raise typer.Exit(INCOMPLETE)


def _fields(cost: "Cost") -> dict[str, object]:
    return {
        "Cells": f"{cost.cells:,}",
        "Trials": f"{cost.trials:,} to run, {cost.stored:,} stored",
        "Prompt tokens": f"about {cost.prompt_tokens:,}",
        "Reply tokens": f"at most {cost.reply_tokens:,}",
        "Memory": cost.memory and f"about {cost.memory / 1e9:.1f} GB for unquantised weights and one cache",
    }


def _print_cost(cost: "Cost") -> None:
    print_fields(_fields(cost))


def _say_cost(cost: "Cost") -> None:
    say(" ".join(f"{name}: {value}." for name, value in _fields(cost).items() if value))
