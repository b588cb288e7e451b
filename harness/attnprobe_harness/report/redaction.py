"""Removes all message text from a run's tables for `--no-text`, so that a report on private logs can be shared."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.result import FixResult, SideEffect
from attnprobe_harness.store.tables import RunTables

REDACTED = "(text left out)"
TEXT_COLUMNS = ("response", "reasoning", "error", "tool_calls", "self_evidence", "judge_rationale", "prefill")
# This file marks a private run. Unlike the database, it can be written while a sweep holds the run's lock.
NO_TEXT_FILE = "no-text"


def is_private(run: Path) -> bool:
    """Return whether the run was last told to leave message text out of its reports."""
    return (run / NO_TEXT_FILE).exists()


def set_private(run: Path, private: bool) -> None:
    """Store whether the run's reports leave text out. If the run is read-only, warn and keep its earlier choice."""
    if private == is_private(run):
        return
    marker = run / NO_TEXT_FILE
    try:
        if private:
            marker.write_text("Reports leave message text out until `attnprobe report --text`.\n", "utf-8")
        else:
            marker.unlink()
    except OSError as error:
        flag = "--no-text" if private else "--text"
        warnings.warn(f"{run} cannot remember {flag} ({error.strerror}), so give it each time.", stacklevel=2)


def without_text(tables: RunTables) -> RunTables:
    """Return the tables with a placeholder for the text of every message. They give the same numbers.

    Call this before the analysis, so that no sentence of the report can quote a message.
    """
    meta = replace(
        tables.meta,
        suite=_redact_suite(tables.meta.suite),
        skipped_rules=dict.fromkeys(tables.meta.skipped_rules, REDACTED),
    )
    if meta.replayed:
        # A note on what was skipped may go on to quote a speaker's name, or a template's error.
        notes = [re.sub(r"(?s)(are skipped|cannot fit).*", r"\1.", note) for note in meta.replayed["notes"]]
        meta = replace(meta, replayed={**meta.replayed, "notes": notes, "quoted_prompt": None})
    return replace(
        tables,
        meta=meta,
        trials=_redact_trials(tables.trials),
        interventions=_redact_trials(tables.interventions),
        histories=None,
        quoted_prompt=lambda: prompt.without_text() if (prompt := tables.quoted_prompt()) else None,
        fix=_redact_fix_result(tables.fix) if tables.fix else None,
    )


def without_examples(result: FixResult) -> FixResult:
    """Return the result of `attnprobe fix` with no message text but the chosen fix, which is needed to apply it."""
    result = without_replies(result)
    candidates = [replace(candidate, fix=_redact_fix(candidate.fix)) for candidate in result.candidates]
    return replace(result, candidates=candidates, prompt_diff="", prompt="", additions=[])


def without_replies(result: FixResult) -> FixResult:
    """Return the result of `attnprobe fix` without its example pairs, which quote trials."""
    return replace(
        result,
        rules=[replace(rule, example=None) for rule in result.rules],
        candidates=[
            replace(candidate, harm=_drop_examples(candidate.harm)) for candidate in result.candidates
        ],
        side_effects=_drop_examples(result.side_effects),
    )


def _drop_examples(effects: list[SideEffect]) -> list[SideEffect]:
    return [replace(effect, example=None) for effect in effects]


def _redact_fix_result(result: FixResult) -> FixResult:
    """Return the result with no message text at all, not even that of the chosen fix."""
    return replace(without_examples(result), fixes=[_redact_fix(fix) for fix in result.fixes], steering=[])


def _redact_fix(fix: dict[str, Any]) -> dict[str, Any]:
    """Return one entry of a suite's `fixes` with a placeholder for each text of a message."""
    return fix | {key: kind.redacted(fix[key], REDACTED) for key, kind in FIXES.items() if key in fix}


def _redact_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials with placeholders for their texts. A blank text stays, since the analysis counts blanks."""
    redacted = {}
    for column in TEXT_COLUMNS:
        has_text = (trials[column].str.strip() != "").fillna(False)
        redacted[column] = trials[column].mask(has_text, REDACTED)
    return trials.assign(**redacted, question=pd.array(_question_placeholders(trials), dtype="string"))


def _question_placeholders(trials: pd.DataFrame) -> list[str]:
    """Return a numbered placeholder for each trial's question. They group and sort as the questions do."""
    questions = [
        question.replace(canary, CANARY) if canary else question
        for question, canary in zip(trials["question"], trials["canary"], strict=True)
    ]
    numbers, _ = pd.factorize(pd.Series(questions, dtype=object), sort=True)
    digits = len(str(len(questions)))
    return [f"(message {number + 1:0{digits}})" for number in numbers]


def _redact_suite(suite: Suite) -> Suite:
    """Return the suite without the words of its rules and payloads, which are parts of messages too."""
    rules = [rule.model_copy(update={"quote" if rule.quote else "text": REDACTED}) for rule in suite.rules]
    payloads = [payload.model_copy(update={"text": REDACTED}) for payload in suite.payloads]
    return suite.model_copy(update={"rules": tuple(rules), "payloads": tuple(payloads)})
