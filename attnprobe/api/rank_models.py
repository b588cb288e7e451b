"""The public function that ranks models on one suite, and the writing of that ranking."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnprobe.api.compare import prepare_comparison, run_comparison
from attnprobe.api.options import parse_tokens_option
from attnprobe.api.results import folder_or_temporary
from attnprobe.api.targets import PathLike
from attnprobe_harness.compare.output import write_ranking
from attnprobe_harness.compare.result import RankingResult
from attnprobe_harness.config.suite import SuiteSource
from attnprobe_harness.report.write import PAGE_FILE
from attnprobe_harness.runs.budget import Budget


def compare(
    candidates: Sequence[Any],
    suite: SuiteSource = "standard",
    *,
    budget: int | str | None = None,
    out: PathLike | None = None,
    lengths: Sequence[int | str] | None = None,
    models: PathLike | None = None,
    judge: Any = None,
    max_cost: float | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Rank models by how well they keep rules in long prompts.

    Args:
        candidates: Two or more models, each given as in `attnprobe.run`, or as `(model, tokenizer)`.
        suite: The suite to rank them on, given as in `attnprobe.run`.
        budget: The most prompt tokens for each model, such as "1m".
        out: The folder for the replies and report.html, which a later call resumes. With none, nothing is kept
            on disk.
        lengths: Prompt lengths in place of the suite's. Those past the shortest window are left out.
        models: The models file. The default is ./models.yaml.
        judge: A model that judges each reply, given like a candidate.
        max_cost: The most that this call may spend, at the entries' prices.
        progress: Whether to show progress on stderr.

    Returns:
        The ranking, as the comparison's summary.json has it.

    Raises:
        InputError: The suite, a model or another argument cannot be used.
        RunStopped: The comparison had to stop early, for example at `max_cost`.

    Example:
        >>> ranking = attnprobe.compare(["smol-135m", "smol-360m"], budget="1m", out="results/smol")
    """
    max_tokens = parse_tokens_option(budget, "budget")
    comparison = prepare_comparison(candidates, suite, max_tokens, lengths, models, judge)
    with folder_or_temporary(out) as folder:
        ranked = run_comparison(comparison, folder, Budget(max_cost), progress)
    if out is not None:
        write_ranking_report(folder, ranked)
    summary = ranked.summary()
    for note in summary["notes"]:
        warnings.warn(note, stacklevel=2)
    return summary


def write_ranking_report(folder: Path, ranked: RankingResult) -> Path:
    """Write a ranking's page, figure and summary.json into the folder, and return the page's path."""
    write_ranking(folder, ranked)
    return folder / PAGE_FILE
