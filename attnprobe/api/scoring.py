"""Gets second opinions on a run's stored replies: from edited checks, from a judge, or from a person's labels.

A check is a suite's test of whether a reply obeys a rule, and a judge is a second model that decides the same.
"""

import warnings
from pathlib import Path

from attnprobe.api.catalog import find_suite
from attnprobe.api.progress import open_executor
from attnprobe.api.targets import PathLike, find_target
from attnprobe_harness.analysis.scorers import next_review_strata, review_sample
from attnprobe_harness.config.suite import SuiteSource
from attnprobe_harness.errors import InputError
from attnprobe_harness.report.redaction import is_private
from attnprobe_harness.report.review_sheet import read_sheet, write_sheet
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.judging import JudgePlanner
from attnprobe_harness.scoring.check_examples import require_examples_to_pass
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.assessments import add_labels, set_strata
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.merge import open_to_write
from attnprobe_harness.store.tables import RunTables, read_tables
from attnprobe_harness.store.verdicts import rescore_run


def score_folder(
    folder: Path, suite: SuiteSource | None, judge: str | None, models: PathLike | None, budget: Budget
) -> RunTables:
    """Score a run's stored replies again, and return its tables. The model that wrote them is not called.

    The checks are those of `suite`, or else the run's own. A judge is asked if `judge` or that suite names one.
    """
    edited_suite = None if suite is None else find_suite(suite)
    if edited_suite:
        require_examples_to_pass(Scorer(edited_suite))
    judge = judge or (edited_suite.judge if edited_suite else None)
    judge_target = None if judge is None else find_target(judge, models)
    if judge_target:
        budget.require_price(judge_target)
        judge_target.check_ready()
    with open_to_write(folder) as opened:
        scorer = rescore_run(opened, edited_suite)
        if scorer.skipped:
            warnings.warn(
                f"Code that a run folder names is never run, so {', '.join(sorted(scorer.skipped))} kept its "
                "stored verdicts. Pass --suite to apply a Python check.",
                stacklevel=2,
            )
        if judge_target:
            with open_executor(budget, visible=True) as executor:
                executor.run(JudgePlanner(opened, scorer, judge_target))
        return read_tables(opened)


def draw_review_sheet(folder: Path, size: int, seed: int, output: Path | None) -> tuple[Path, int]:
    """Write a sample of a run's unlabelled trials to a CSV to label. Return its path and its number of trials."""
    if output is None and is_private(folder):
        raise InputError(
            f"{folder} was reported with --no-text, and a sheet to label holds the replies. "
            "Name a file for it with -o."
        )
    sheet = output or folder / "review.csv"
    with open_run(folder, write=True) as opened:
        tables = read_tables(opened)
        sample = review_sample(tables, size, seed)
        if sample.empty:
            raise InputError(f"{folder} has no answered trial without a label.")
        write_sheet(sample, tables.meta, sheet)
        set_strata(opened, next_review_strata(tables))
    return sheet, len(sample)


def store_review_labels(folder: Path, sheet: Path) -> int:
    """Store the labels of a filled-in sheet in the run, and return how many there are."""
    with open_run(folder, write=True) as opened:
        labels = read_sheet(sheet)
        add_labels(opened, labels)
    return len(labels)
