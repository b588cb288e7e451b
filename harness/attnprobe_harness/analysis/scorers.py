"""Whose verdict is mapped: the rule's check, the model's self-report, or the judge's."""

from dataclasses import replace
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.cells import is_blank
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import SIDE_QUESTION_ARMS

VERDICTS = {"check": "adhered", "self": "self_adhered", "judge": "judge_adhered", "label": "label_adhered"}


def scored_by(tables: RunTables, scorer: str) -> RunTables:
    """The same run, with that scorer's verdict as `adhered`."""
    if scorer not in (names := ("check", "self", "judge")):
        raise InputError(f"There is no scorer {scorer!r}. {suggestion(scorer, names)}")
    if scorer == "check":
        return tables
    if scorer == "self" and not tables.meta.suite.reports:
        raise InputError(
            "This run has no self-reports. Add self_report: followup to the suite and run it again."
        )
    if scorer == "judge" and not tables.meta.judge:
        raise InputError("This run has no judge. Add one with `attnprobe score RUN --judge MODEL`.")
    trials, verdicts = tables.trials, tables.trials[VERDICTS[scorer]]
    if not (inline := scorer == "self" and tables.meta.suite.reports == "inline"):  # which is about no reply
        # Saying nothing never counts as obeying, and the rest of a reply that was cut off may break the rule.
        is_cut_off = (trials["finish"] == "length").fillna(False) & (tables.meta.suite.score_first is None)
        verdicts = verdicts.mask((is_blank(trials) | is_cut_off) & verdicts.fillna(False))
    # The recall question has only its own check, whoever scores the rest.
    trials = trials.assign(adhered=verdicts.mask(trials["arm"].isin(SIDE_QUESTION_ARMS), trials["adhered"]))
    trials = trials.assign(adhered=trials["adhered"].mask(trials["status"] == NOT_APPLICABLE))
    meta = replace(tables.meta, scorer=scorer, role="user" if inline else tables.meta.role)
    if inline:
        # The answer came from another prompt, which a context's trials share, and whose attention is unknown.
        unknown: dict[str, Any] = dict.fromkeys(
            ["attention_mass", "attention_lift", "rule_visible", "position", "judge_leaked", "degenerate"],
            pd.NA,
        )
        request = trials["self_request_id"].fillna(trials["request_id"])
        trials = trials.assign(request_id=request, recited=False, quoted=False, response="{}", **unknown)
    return replace(tables, trials=trials, meta=meta)
