"""`demo` and `init`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.options import Model
from attnprobe.cli.output import resumable, say
from attnprobe.cli.report import present
from attnprobe.cli.results import read

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_ROUNDS, DEMO_PROOF = (3, 6), 12  # about half of what `fix` takes


def demo(
    model: Model = DEMO_MODEL,
    out: Annotated[Path, typer.Option(help="The run folder.")] = Path("results/demo"),
) -> None:
    """See a small real model lose a rule, learn why, and fix it."""
    say("Step 1 of 3: where does the rule fail? Loading the model, which is downloaded the first time.")
    from attnprobe.api.catalog import DATA
    from attnprobe.api.fixing import FixRequest, fix_folder
    from attnprobe.api.follow_up import explain_folder
    from attnprobe.api.sweep import prepare, run_sweep
    from attnprobe.engines.weights.resident import keep_loaded
    from attnprobe_harness.explain.settings import Settings
    from attnprobe_harness.fixes.search.aims import Effort
    from attnprobe_harness.runs.budget import Budget
    from attnprobe_harness.runs.progress import Progress

    models = DATA / "models.yaml" if model == DEMO_MODEL else None
    with keep_loaded(), resumable(out):
        sweep = prepare(DATA / "demo.yaml", model, models)
        say(f"The rule: {sweep.plan.suite.rules[0].text}")
        run_sweep(sweep, out, Progress(), Budget())
        say("Step 2 of 3: why? Changing the model's attention, and watching what it does.")
        explain_folder(out, model, models, None, Settings(cells=1, doses=()))
        say("Step 3 of 3: what brings it back? Trying fixes, and proving the best on fresh trials.")
        request = FixRequest(model=model, models=models, effort=Effort(DEMO_ROUNDS, DEMO_PROOF))
        fix_folder(out, request, Budget(), say)
    present(out, read(out), in_full=("where", "why", "fix"))


def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a commented suite.yaml and models.yaml. Existing files are left alone."""
    from attnprobe.api.catalog import DATA

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("suite.yaml", "models.yaml"):
        if (folder / name).exists():
            say(f"{folder / name} exists and was left alone.")
        else:
            shutil.copyfile(DATA / name, folder / name)
            say(f"Wrote {folder / name}")
    say("Next, in that folder: attnprobe run suite.yaml -m smol-360m --out results/first")
