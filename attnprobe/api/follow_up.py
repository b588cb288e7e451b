"""The work on a run that exists: probing, explaining and scoring it again."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnprobe.api.catalog import find_suite
from attnprobe.api.progress import executing
from attnprobe.api.targets import PathLike, find_prober, find_target
from attnprobe_harness.config.suite import SuiteSource
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.settings import Settings
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.judging import JudgePlanner
from attnprobe_harness.store.folder import RunFolder, open_run
from attnprobe_harness.store.merge import open_to_write
from attnprobe_harness.store.shards import WHOLE, Shard, open_shard
from attnprobe_harness.store.tables import RunTables, read_tables
from attnprobe_harness.store.verdicts import rescore_run, trusted_scorer

if TYPE_CHECKING:
    from attnprobe_harness.explain.planner import Cost


def probe_folder(
    folder: Path,
    model: Any,
    models: PathLike | None,
    size: int | None,
    shard: Shard | None = None,
    visible: bool = True,
) -> RunTables:
    from attnprobe_harness.runs.probing import ProbePlanner

    with open_run(folder) if shard else open_to_write(folder) as source, ExitStack() as stack:
        target = find_prober(source.description(), model, models, size)
        written = stack.enter_context(open_shard(folder, shard)) if shard else source
        with executing(Budget(), visible) as executor:
            executor.run(ProbePlanner(source, written, target, size, shard or WHOLE))
        return read_tables(source)


def explain_folder(
    folder: Path,
    model: Any,
    models: PathLike | None,
    suite: SuiteSource | None,
    settings: Settings,
    shard: Shard | None = None,
    dry_run: bool = False,
    announce: "Callable[[Cost], None]" = lambda _: None,
    visible: bool = True,
) -> RunTables:
    from attnprobe_harness.explain.explaining import ExplainPlanner

    with open_run(folder) if shard or dry_run else open_to_write(folder) as source, ExitStack() as stack:
        require_a_model(source)
        target = find_prober(source.description(), model, models, None)
        scorer = trusted_scorer(source, None if suite is None else find_suite(suite))
        written = stack.enter_context(open_shard(folder, shard)) if shard and not dry_run else source
        experiment = ExplainPlanner(source, written, target, scorer, settings, shard or WHOLE)
        announce(experiment.cost())
        if not dry_run:
            with executing(Budget(), visible) as executor:
                executor.run(experiment)
        return read_tables(source)


def score(
    folder: Path, suite: SuiteSource | None, judge: str | None, models: PathLike | None, budget: Budget
) -> RunTables:
    edited = None if suite is None else find_suite(suite)
    judge = judge or (edited.judge if edited else None)
    target = None if judge is None else find_target(judge, models)
    if target:
        budget.require_price(target)
        target.check_ready()
    with open_to_write(folder) as opened:
        scorer = rescore_run(opened, edited)
        if scorer.skipped:
            warnings.warn(
                f"Code that a run folder names is never run, so {', '.join(sorted(scorer.skipped))} kept its "
                "stored verdicts. Pass --suite to apply a Python check.",
                stacklevel=2,
            )
        if target:
            with executing(budget, visible=True) as executor:
                executor.run(JudgePlanner(opened, scorer, target))
        return read_tables(opened)


def require_a_model(run: RunFolder) -> None:
    run.description().require_grid()
    if run.description().entry.logged:
        raise InputError(
            "An intervention needs the model that wrote the replies. Replay the logs on one first."
        )
    if run.description().suite.fixes:
        raise InputError(
            "This run's suite has fixes, so a rule may stand in its prompt twice, and an intervention would reach "
            "only one copy. Use the run without them."
        )
