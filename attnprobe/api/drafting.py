"""Drafts a suite from a system prompt, or from logs that hold one."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnprobe.api.progress import open_executor
from attnprobe.api.results import folder_or_temporary
from attnprobe.api.targets import PathLike, find_target
from attnprobe_harness.drafting.draft import Draft
from attnprobe_harness.drafting.planner import WriterPlanner
from attnprobe_harness.drafting.source import read_source
from attnprobe_harness.drafting.suite_file import require_new_file, write_suite
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.store.folder import open_run


def draft(
    source: PathLike,
    *,
    out: PathLike | None = None,
    writer: Any = None,
    models: PathLike | None = None,
    max_cost: float | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Draft a suite with a rule for each policy of a system prompt. What it still needs is given as warnings.

    Args:
        source: A text or Markdown file that holds the prompt, or a log file.
        out: A new YAML file to write the suite to. With none, nothing is written.
        writer: A model that writes each rule's check and questions, given like the judge of `attnprobe.run`.
            With none, a judge checks each policy on its own words.
        models: The models file. The default is ./models.yaml.
        max_cost: The most that this call may spend, at the writer's price. The rest is then left to the judge.
        progress: Whether to show progress on stderr.

    Returns:
        The suite, as a dict that `attnprobe.run` takes.

    Raises:
        InputError: The source has no policy, `out` exists, or the writer gave no usable answer at all.

    Example:
        >>> suite = attnprobe.draft("logs.jsonl", writer="my-model", out="suite.yaml")
        >>> trials = attnprobe.run(suite, "logged")
    """
    drafted = draft_suite(
        Path(source), Path(out) if out else None, writer, models, Budget(max_cost), progress
    )
    for message in [*drafted.notes(), *(f"The suite still needs this. {need}" for need in drafted.needs())]:
        warnings.warn(message, stacklevel=2)
    return drafted.as_data()


def draft_suite(
    source: Path, out: Path | None, writer: Any, models: PathLike | None, budget: Budget, visible: bool = True
) -> Draft:
    """Return the draft, after writing it to `out` if that is given."""
    drafted = Draft.of(read_source(source))
    if out:
        require_new_file(out)
    if writer is not None:
        drafted = _filled_in(drafted, writer, models, budget, visible)
    if out:
        write_suite(drafted, out)
    return drafted


def _filled_in(drafted: Draft, writer: Any, models: PathLike | None, budget: Budget, visible: bool) -> Draft:
    """Return the draft with the writer's rules. A writer that has a name is also the suite's judge."""
    target = find_target(writer, models, is_kept_on_disk=False)
    if target.entry.logged:
        raise InputError("--writer takes a model, and logged is none.")
    budget.require_price(target)
    target.check_ready()
    with folder_or_temporary(None) as folder, open_run(folder, create=True) as run:
        planner = WriterPlanner(run, target, drafted.source, drafted.rules)
        try:
            with open_executor(budget, visible) as executor:
                executor.run(planner)
        except RunStopped as stop:
            if not planner.answered:
                raise InputError(f"No suite was written. {stop}") from None
            warnings.warn(
                f"The rules that the writer had not finished are left to the judge. {stop}", stacklevel=2
            )
    if not planner.answered:
        raise InputError(
            f"{target.name} gave no usable answer, so no suite was written. {planner.rules[0].comment}"
        )
    written = {rule.id: rule for rule in planner.rules}
    policies = [written.get(rule.id, rule) for rule in drafted.policies]
    filled = replace(drafted, policies=policies, judge=writer if isinstance(writer, str) else None)
    if not filled.rules:
        raise InputError(f"{target.name} takes no policy of the prompt for a rule. Draft without --writer.")
    return filled
