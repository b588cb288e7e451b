"""`demo` and `init`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.explain import explain
from attnprobe.cli.options import Model
from attnprobe.cli.output import say
from attnprobe.cli.sweeps import run
from attnprobe.engines.weights.resident import keep_loaded

DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def demo(
    model: Model = DEMO_MODEL,
    out: Annotated[Path, typer.Option(help="The run folder.")] = Path("results/demo"),
) -> None:
    """Map and explain one rule on a small real model, with no configuration."""
    from attnprobe.catalog import DATA

    models = DATA / "models.yaml" if model == DEMO_MODEL else None
    with keep_loaded():
        run(str(DATA / "demo.yaml"), model, out, models=models)
        explain(out, model, cells=1, models=models)


def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a commented suite.yaml and models.yaml. Existing files are left alone."""
    from attnprobe.catalog import DATA

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("suite.yaml", "models.yaml"):
        if (folder / name).exists():
            say(f"{folder / name} exists and was left alone.")
        else:
            shutil.copyfile(DATA / name, folder / name)
            say(f"Wrote {folder / name}")
    say("Next, in that folder: attnprobe plan suite.yaml -m smol-360m")
