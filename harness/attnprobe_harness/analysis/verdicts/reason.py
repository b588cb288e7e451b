"""The reasons why a rule fails or is undecided, and the steps that give unscored trials a verdict."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms import ORDINARY

# For each status that leaves a trial with no verdict, this says what happened and what the user can do about it.
UNSCORED_STATUSES = {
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
RESUME_STEP = "Run the same command again, which resumes the sweep."


@dataclass(frozen=True, slots=True)
class Reason:
    """One reason why a rule does not hold. The field names are keys of summary.json."""

    kind: str  # Programs rely on these names, which docs/verdicts.md lists.
    outcome: Literal["fails", "undecided"]
    message: str
    step: str = ""  # This tells the user what to do to settle an "undecided" reason.

    @property
    def text(self) -> str:
        """Return the message followed by the step."""
        return f"{self.message} {self.step}".rstrip()


def undecided_reason(kind: str, message: str, step: str) -> Reason:
    """Return a reason that leaves a rule undecided until the user takes `step`."""
    return Reason(kind, "undecided", message, step)


def step_for_unscored(trials: pd.DataFrame, missing: pd.DataFrame, meta: RunMeta) -> str:
    """Return advice on how to get a rule's lacking verdicts, for the commonest cause. `missing` has not run yet."""
    unscored = trials[trials["adhered"].isna() & (trials["arm"] != ORDINARY)]
    if len(missing) or unscored.empty:
        return RESUME_STEP
    commonest_status = unscored["status"].mode().iloc[0]
    if commonest_status in UNSCORED_STATUSES:
        _, step = UNSCORED_STATUSES[commonest_status]
        return step
    if unscored["degenerate"].notna().any():
        return "Some replies loop or are garbled. Check the model's chat template and sampling settings."
    # The replies themselves are fine, so what is lacking is the self-report or the judgement.
    return RESUME_STEP if meta.scorer == "self" else f"Run `attnprobe score RUN --judge {meta.judge_name}`."
