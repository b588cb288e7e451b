"""`probe` and `inspect`: attention behind a run's replies, and on a prompt of the user's own."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.options import Model, Models, Run, ShardOption, SweptModel
from attnprobe.cli.output import INCOMPLETE, resumable, say
from attnprobe.cli.report import present
from attnprobe_harness.errors import InputError, RunStopped


def probe(
    run: Run,
    model: SweptModel = None,
    sample: Annotated[
        int | None,
        typer.Option(
            "--sample", "-n", metavar="N", min=1, help="Trials, spread over the cells.  [default: all]"
        ),
    ] = None,
    models: Models = None,
    shard_option: ShardOption = None,
) -> None:
    """Follow a run's replies through transformers, and record the attention behind them."""
    from attnprobe.api.follow_up import probe_folder
    from attnprobe.cli.launcher import claim_shard, say_shard_ended

    shard = claim_shard(shard_option)
    with resumable(run):
        tables = probe_folder(run, model, models, sample, shard)
    if shard:
        say_shard_ended(shard, run)
        return
    present(run, tables)
    if not tables.complete:
        raise typer.Exit(INCOMPLETE)


def inspect(
    chat: Annotated[Path, typer.Argument(metavar="CHAT.json", help="Messages, a request, or a log of them.")],
    model: Model,
    span: Annotated[list[str], typer.Option(metavar="TEXT", help="A quote from the chat. May be repeated.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The figure.  [default: CHAT-attention.png]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    models: Models = None,
    conversation: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Which one of a log, by id or number.  [default: the first]"),
    ] = None,
    all_turns: Annotated[
        bool, typer.Option("--all-turns", help="Follow the spans across every reply.")
    ] = False,
) -> None:
    """Show the attention on quoted parts of your own prompt, where the reply would start."""
    from rich.console import Console

    from attnprobe.api.chat import inspect_chat
    from attnprobe_harness.inspection.display import FIGURE_FORMATS, inspection_figure, inspection_tables
    from attnprobe_harness.report.figures.fonts import with_fonts

    figure = output or Path(f"{chat.stem}-attention.png")
    if figure.suffix.lower() not in FIGURE_FORMATS or not figure.parent.is_dir():
        raise InputError(f"-o needs a file in a folder that exists, ending in {', '.join(FIGURE_FORMATS)}.")
    try:
        inspection = inspect_chat(chat, model, span, models, conversation, all_turns)
    except RunStopped as stop:
        raise InputError(str(stop)) from None
    if as_json:
        print(json.dumps(asdict(inspection)))
    else:
        Console(highlight=False).print(inspection_tables(inspection))
    with_fonts(inspection_figure(inspection)).savefig(figure, dpi=130)
    say(f"Wrote {figure}")
