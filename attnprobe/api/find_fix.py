"""The public function that searches for a fix and validates it."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from attnprobe.api.fix import FixRequest, fix_folder
from attnprobe.api.options import model_argument, parse_tokens_option
from attnprobe.api.targets import PathLike
from attnprobe_harness.config.suite import SuiteSource
from attnprobe_harness.runs.budget import Budget


def fix(
    run: PathLike,
    model: Any = None,
    tokenizer: Any = None,
    *,
    rules: str | Sequence[str] | None = None,
    prompts: PathLike | Sequence[PathLike] = (),
    rewriter: Any = None,
    approve: Callable[[str, str], bool] | None = None,
    steer: bool = False,
    budget: int | str | None = None,
    max_cost: float | None = None,
    judge: Any = None,
    suite: SuiteSource | None = None,
    models: PathLike | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Find a change that brings each lost rule back, and validate it on held-out trials.

    Args:
        run: The run's folder. The results go into its subfolder fix/.
        model: The run's model, given as in `attnprobe.run`. The default is the one that the run names.
        tokenizer: The tokenizer of a loaded model.
        rules: The ids of the rules to fix. The default is all of them.
        prompts: Files that each hold a whole system prompt to try, as with --try.
        rewriter: A model that rewords each lost rule.
        approve: Is called with a rule's id and a rewording, which is tried only if this returns true.
        steer: Whether to try steering attention too, which needs open weights.
        budget: The most prompt tokens that this call may send, such as "2m".
        max_cost: The most that this call may spend, at the entries' prices.
        judge: A model that judges each reply. The default is the run's own judge, if a check needs one.
        suite: The run's suite. A Python check is loaded only from it.
        models: The models file. The default is ./models.yaml.
        progress: Whether to show progress on stderr.

    Returns:
        The contents of fix/fix.json in the run's folder.

    Raises:
        InputError: The run, the model or another argument cannot be used.
        RunStopped: The search had to stop early, for example at `budget` or `max_cost`. The same call goes on.

    Example:
        >>> result = attnprobe.fix("results/first", budget="2m")
        >>> result["fixes"]
    """
    request = FixRequest(
        rules=rules,
        files=[prompts] if isinstance(prompts, str | os.PathLike) else prompts,
        steer=steer,
        model=model_argument(model, tokenizer),
        rewriter=rewriter,
        approve=approve,
        judge=judge,
        suite=suite,
        models=models,
    )
    limits = Budget(max_cost, parse_tokens_option(budget, "budget"))
    result = fix_folder(Path(run), request, limits, lambda _: None, progress)
    if not result.complete:
        for note in result.notes:
            warnings.warn(note, stacklevel=2)
    return json.loads(
        json.dumps(result.as_data())
    )  # The round trip gives exactly the types that the file has.
