"""`plan` and `run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnprobe.cli.options import Judge, MaxCost, Model, Models, ShardOption, listed
from attnprobe.cli.output import INCOMPLETE, print_fields, resumable, say
from attnprobe.cli.report import present
from attnprobe.cli.results import read
from attnprobe_harness.errors import RunStopped

if TYPE_CHECKING:
    from attnprobe_harness.runs.prepared import Sweep

TURNS_LISTED = 12
SuiteArgument = Annotated[str, typer.Argument(metavar="SUITE", help="A suite file, 'builtin' or 'standard'.")]
SkipUnfit = Annotated[bool, typer.Option("--skip-unfit", help="Leave out cells that cannot fit the window.")]
Adaptive = Annotated[
    bool, typer.Option("--adaptive", help="Take only the trials that settle each depth's limit.")
]
Lengths = Annotated[str | None, typer.Option(metavar="8k,32k", help="In place of the suite's.")]
Depths = Annotated[str | None, typer.Option(metavar="0%,50%", help="In place of the suite's.")]
Repeats = Annotated[int | None, typer.Option(metavar="N", min=1, help="In place of the suite's.")]


def plan(
    suite: SuiteArgument,
    model: Model,
    models: Models = None,
    judge: Judge = None,
    skip_unfit: SkipUnfit = False,
    adaptive: Adaptive = False,
    lengths: Lengths = None,
    depths: Depths = None,
    repeats: Repeats = None,
) -> None:
    """Count a sweep's trials, tokens, cost and memory. Calls no model."""
    from attnprobe_harness.report.labels import engine_label, money
    from attnprobe_harness.report.words.sentences import power_line
    from attnprobe_harness.runs.workload import estimate, judge_cost

    sweep = _prepare(
        suite, model, models, judge, None, skip_unfit, None, adaptive, _overrides(lengths, depths, repeats)
    )
    target, counted = sweep.plan.target, estimate(sweep.plan)
    memory, cost = target.memory(counted.longest), counted.cost(target)
    judging = judge_cost(sweep.plan, sweep.judge) if sweep.judge else None
    arms = ", ".join(f"{count:,} {arm}" for arm, count in counted.trials.items())
    cached = f"; {money(cost[0])} if each context is cached" if cost and cost[0] < cost[1] else ""
    unpriced = "unknown: the entry has no price" if target.entry.served else None
    replayed, count = sweep.plan.planned.replayed, len(sweep.plan.planned.fillers)
    extents, asked = sweep.plan.lengths or (replayed["turns"] if replayed else []), not target.entry.logged
    print_fields(
        {
            "Model": target.version,
            "Runs on": engine_label(target.provenance),
            "Window": f"{target.window:,} tokens" if asked else None,
            "Conversations": replayed and f"{count:,}",
            "Turns": _listed(replayed["turns"]) if replayed and replayed["turns"] else None,
            "Lengths": ", ".join(f"{length:,}" for length in sweep.plan.lengths) or None,
            "Trials": f"{sum(counted.trials.values()):,} ({arms})",
            "Detects": power_line(
                count,
                len(sweep.plan.suite.swept_depths),
                len(extents),
                "lengths" if sweep.plan.lengths else "turns",
            ),
            "Prompt tokens": f"about {counted.prompt_tokens:,}; {counted.computed_tokens:,} with prefixes shared"
            if asked
            else None,
            "Adaptive": _adaptive_tokens(sweep) if adaptive else None,
            "Reply tokens": f"at most {counted.reply_tokens:,}" if asked else None,
            "Max tokens": _max_tokens(sweep) if asked else None,
            "Cost": f"about {money(cost[1])}{cached}" if cost else unpriced,
            "Judge": sweep.judge and sweep.judge.version + (f", about {money(judging)}" if judging else ""),
            "Memory": memory and f"about {memory / 1e9:.1f} GB for unquantised weights and one cache",
        }
    )


def run(
    suite: SuiteArgument,
    model: Model,
    out: Annotated[Path | None, typer.Option(help="The run folder.  [default: results/SUITE-MODEL]")] = None,
    models: Models = None,
    judge: Judge = None,
    max_cost: MaxCost = None,
    model_version: Annotated[
        str | None, typer.Option(metavar="TAG", help="Reuse only replies stored under this tag.")
    ] = None,
    skip_unfit: SkipUnfit = False,
    probe: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Then rerun N trials in transformers, for their attention."),
    ] = None,
    shard_option: ShardOption = None,
    adaptive: Adaptive = False,
    lengths: Lengths = None,
    depths: Depths = None,
    repeats: Repeats = None,
    tokens: Annotated[
        str | None, typer.Option("--budget", metavar="2m", help="Stop before sending more prompt tokens.")
    ] = None,
) -> None:
    """Run or resume a sweep, then report on it."""
    from attnprobe.api.sweep import run_sweep
    from attnprobe.cli.launcher import claim_shard, is_launched, say_shard_ended
    from attnprobe_harness.parsing.numbers import token_count
    from attnprobe_harness.report.labels import file_stem
    from attnprobe_harness.runs.budget import Budget
    from attnprobe_harness.runs.progress import Progress

    launched = is_launched()
    shard = claim_shard(shard_option)
    sweep = _prepare(
        suite,
        model,
        models,
        judge,
        model_version,
        skip_unfit,
        probe,
        adaptive,
        _overrides(lengths, depths, repeats),
    )
    target, progress, budget = (
        sweep.plan.target,
        Progress(),
        Budget(max_cost, token_count("--budget", tokens)),
    )
    folder = out or Path("results", file_stem(f"{sweep.plan.suite.name}-{Path(model).name}".lower()))
    written = shard.folder(folder) if shard else folder
    say(f"Running {sweep.plan.suite.name} on {target.version} into {written}")
    default, sweep = sweep.plan.settings.max_tokens, sweep.resuming(folder)
    if (kept := sweep.plan.settings.max_tokens) != default:
        say(
            f"This run keeps its max_tokens of {kept:,}. A new run would have {default:,}. To change it, set "
            "max_tokens in the suite, which asks for every reply again."
        )
    with resumable(folder, budget):
        try:
            tables = run_sweep(sweep, folder, progress, budget, shard=shard)
        except RunStopped:
            if budget.out_of_tokens and not shard:  # the user asked for what this many tokens can tell
                present(folder, read(folder))
            raise
    if shard and tables.trials.empty:
        say(
            "This shard has no trials, since there are fewer fillers than shards. Raise repeats, or use fewer."
        )
    elif not progress.generated and not target.entry.logged:
        hint = " If new weights may be behind this name, pass --model-version TAG."
        say(
            "Every reply was already stored, so the model was not called."
            + (hint if target.entry.served else "")
        )
    if shard:
        say_shard_ended(shard, folder)
    else:
        present(folder, tables)
    # A launcher answers one rank's failure by killing the others. `merge` gives the job's exit code.
    if not tables.complete and not (shard and launched):
        raise typer.Exit(INCOMPLETE)


def _overrides(lengths: str | None, depths: str | None, repeats: int | None) -> dict[str, object]:
    return {"lengths": listed(lengths), "depths": listed(depths), "repeats": repeats}


def _max_tokens(sweep: "Sweep") -> str:
    scored = ", which are all that is scored" if sweep.plan.suite.score_first else ""
    return f"{sweep.plan.settings.max_tokens:,} for each reply{scored}"


def _adaptive_tokens(sweep: "Sweep") -> str:
    from attnprobe_harness.runs.adaptive import cases_if
    from attnprobe_harness.runs.workload import estimate

    lost, kept = (
        estimate(sweep.plan, cases_if(sweep.plan.selector(), obeyed)).prompt_tokens
        for obeyed in (False, True)
    )
    return f"{lost:,} prompt tokens if every rule fails at once, {kept:,} if none ever does, and at worst the grid"


def _listed(turns: list[int]) -> str:
    return f"{turns[0]} to {turns[-1]:,}" if len(turns) > TURNS_LISTED else ", ".join(map(str, turns))


def _prepare(
    suite: str,
    model: str,
    models: Path | None,
    judge: str | None,
    model_version: str | None,
    skip_unfit: bool,
    probe: int | None,
    adaptive: bool,
    overrides: dict[str, object],
) -> "Sweep":
    from attnprobe.api.sweep import prepare

    sweep = prepare(
        suite,
        model,
        models,
        judge,
        model_version,
        skip_unfit,
        probe=probe,
        adaptive=adaptive,
        overrides=overrides,
    )
    for warning in sweep.warnings:
        say(f"Warning: {warning}")
    return sweep
