"""The commands for a new user: `demo` and `init`."""

from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.options import ModelOption
from attnprobe.cli.output import print_and_write_report, resumable, say

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    model: ModelOption = DEMO_MODEL,
    out: Annotated[Path, typer.Option(help="The run folder.")] = Path("results/demo"),
) -> None:
    """See a small real model lose a rule, learn why, and fix it."""
    # This comes before the imports, which take a while.
    say("Step 1 of 3: where does the rule fail? Loading the model, which is downloaded the first time.")
    from attnprobe.api.results import read_run
    from attnprobe.api.starters import run_demo

    with resumable(out):
        run_demo(model, out, use_builtin_models=model == DEMO_MODEL, announce=say)
    print_and_write_report(out, read_run(out), in_full=("where", "why", "fix"))


def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a commented suite.yaml and models.yaml, with schemas. Existing files are left alone."""
    from attnprobe.api.starters import copy_starter_files

    for path, was_written in copy_starter_files(folder):
        say(f"Wrote {path}" if was_written else f"{path} exists and was left alone.")
    say("Next, in that folder: attnprobe run suite.yaml -m smol-360m --out results/first")
