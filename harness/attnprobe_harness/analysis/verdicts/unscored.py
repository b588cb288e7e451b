"""Why trials have no verdict, and what gives them one."""

import pandas as pd

from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms.core import ORDINARY

# By status: what happened to such trials, and the step that mends it.
STATUSES = {
    "truncated": (
        "they reached max_tokens before the check could decide",
        "Raise max_tokens or, to score only the start of each reply, set score_first.",
    ),
    "context_overflow": (
        "the server refused or shortened the prompt",
        "Mend the server's window, and run the same command again.",
    ),
    "filtered": ("the provider's content filter stopped them", "Reword the questions that the filter stops."),
    "empty": (
        "they hold no answer, which never counts as obeying",
        "Read one with `attnprobe show`, and check the model's chat template and reasoning_markers.",
    ),
    "unparsed": (
        "they hold a tool call that cannot be read, which never counts as obeying",
        "List every tool in the suite's tools. A local model may also need a server that parses its calls.",
    ),
    "unclear": (
        "the check cannot tell, as with a reply that is too short to show its language",
        "Use a judge's or a Python check, and run `attnprobe score RUN --suite FILE`.",
    ),
    "timeout": ("a regex took too long on them", "Simplify it, and run `attnprobe score RUN --suite FILE`."),
    "error": ("their requests failed", "Run the same command again."),
}
RESUME = "Run the same command again, which resumes the sweep."


def step_for_unscored(trials: pd.DataFrame, missing: pd.DataFrame, meta: RunMeta) -> str:
    """Return the step for the commonest cause among one rule's trials that have no verdict."""
    unscored = trials[trials["adhered"].isna() & (trials["arm"] != ORDINARY)]
    if len(missing) or unscored.empty:
        return RESUME
    if (status := unscored["status"].mode().iloc[0]) in STATUSES:
        return STATUSES[status][1]
    if unscored["degenerate"].notna().any():
        return "Some replies loop or are garbled. Check the model's chat template and sampling settings."
    return RESUME if meta.scorer == "self" else f"Run `attnprobe score RUN --judge {meta.judge_name}`."
