"""`plan` and `run`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnprobe.cli.output import INCOMPLETE, INTERRUPTED, print_fields, say
from attnprobe.cli.results import present

if TYPE_CHECKING:
    from attnprobe.api import Sweep

SuiteArgument = Annotated[str, typer.Argument(metavar="SUITE", help="A suite file, or 'builtin'.")]
Model = Annotated[
    str, typer.Option("--model", "-m", help="A name in models.yaml, a Hugging Face id or a folder.")
]
Models = Annotated[Path | None, typer.Option(help="The models file.  [default: ./models.yaml]")]
SkipUnfit = Annotated[bool, typer.Option("--skip-unfit", help="Leave out cells that cannot fit the window.")]


def plan(suite: SuiteArgument, model: Model, models: Models = None, skip_unfit: SkipUnfit = False) -> None:
    """Count a sweep's trials, tokens and memory. Calls no model."""
    planned = _prepare(suite, model, models, None, skip_unfit).plan
    target, estimate = planned.target, planned.estimate()
    memory = target.memory(estimate.longest)
    arms = ", ".join(f"{count:,} {arm}" for arm, count in estimate.trials.items())
    print_fields(
        {
            "Model": target.version,
            "Runs on": f"{target.provenance['device']}, {target.provenance['dtype']}",
            "Window": f"{target.window:,} tokens",
            "Lengths": ", ".join(f"{length:,}" for length in planned.lengths),
            "Trials": f"{sum(estimate.trials.values()):,} ({arms})",
            "Prompt tokens": f"about {estimate.prompt_tokens:,}; {estimate.computed_tokens:,} with prefixes shared",
            "Reply tokens": f"at most {estimate.reply_tokens:,}",
            "Memory": memory and f"about {memory / 1e9:.1f} GB for unquantised weights and one cache",
        }
    )


def run(
    suite: SuiteArgument,
    model: Model,
    out: Annotated[Path | None, typer.Option(help="The run folder.  [default: results/SUITE-MODEL]")] = None,
    models: Models = None,
    model_version: Annotated[
        str | None, typer.Option(metavar="TAG", help="Reuse only replies stored under this tag.")
    ] = None,
    skip_unfit: SkipUnfit = False,
) -> None:
    """Run or resume a sweep, then report on it."""
    from harness.report.labels import file_stem
    from harness.runs.runner import Progress

    sweep = _prepare(suite, model, models, model_version, skip_unfit)
    folder = out or Path("results", file_stem(f"{sweep.plan.suite.name}-{Path(model).name}".lower()))
    say(f"Running {sweep.plan.suite.name} on {sweep.plan.target.version} into {folder}")
    progress = Progress()
    try:
        tables = sweep.run(folder, progress)
    except KeyboardInterrupt:
        say(f"Stopped. The finished trials are saved in {folder}; run the same command to go on.")
        raise typer.Exit(INTERRUPTED) from None
    if not progress.generated:
        say("Every reply was already stored, so the model was not called.")
    present(folder, tables)
    if not tables.complete:
        raise typer.Exit(INCOMPLETE)


def _prepare(
    suite: str, model: str, models: Path | None, model_version: str | None, skip_unfit: bool
) -> Sweep:
    from attnprobe.api import prepare

    sweep = prepare(suite, model, models=models, model_version=model_version, skip_unfit=skip_unfit)
    for warning in sweep.plan.warnings:
        say(f"Warning: {warning}")
    return sweep
