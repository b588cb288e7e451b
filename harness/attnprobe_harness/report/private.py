"""Takes every message's text out of a run's tables, for a report that can be shared where the logs cannot."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.result import FixResult, SideEffect
from attnprobe_harness.store.tables import RunTables

LEFT_OUT = "(text left out)"
TEXTS = ("response", "reasoning", "error", "tool_calls", "self_evidence", "judge_rationale")
# The choice is a file beside the database, so that it can be stored while a sweep holds the run's lock.
MARKER = "no-text"


def is_private(run: Path) -> bool:
    """Return whether the run was last told to leave message text out of its reports."""
    return (run / MARKER).exists()


def set_private(run: Path, private: bool) -> None:
    """Store the choice for later commands. A run that is read-only keeps the one that it has."""
    if private == is_private(run):
        return
    try:
        if private:
            (run / MARKER).write_text(
                "Reports leave message text out until `attnprobe report --text`.\n", "utf-8"
            )
        else:
            (run / MARKER).unlink()
    except OSError as error:
        flag = "--no-text" if private else "--text"
        warnings.warn(f"{run} cannot remember {flag} ({error.strerror}), so give it each time.", stacklevel=2)


def without_text(tables: RunTables) -> RunTables:
    """It comes before the analysis, so no sentence of the report can quote a message. The numbers stay the same."""
    meta = replace(tables.meta, suite=_suite(tables.meta.suite))
    if meta.replayed:  # a note on what was skipped may quote a speaker's name, or a template's error
        notes = [re.sub(r"(?s)(are skipped|cannot fit).*", r"\1.", note) for note in meta.replayed["notes"]]
        meta = replace(meta, replayed={**meta.replayed, "notes": notes})
    trials, interventions = _trials(tables.trials), _trials(tables.interventions)
    return replace(
        tables, meta=meta, trials=trials, interventions=interventions, fix=tables.fix and _fix(tables.fix)
    )


def without_examples(result: FixResult) -> FixResult:
    """Return the result with no message text, apart from the fix itself, which is needed to apply it."""

    def bare(effects: list[SideEffect]) -> list[SideEffect]:
        return [replace(effect, example=None) for effect in effects]

    return replace(
        result,
        rules=[replace(rule, example=None) for rule in result.rules],
        candidates=[replace(one, fix=_unworded(one.fix), harm=bare(one.harm)) for one in result.candidates],
        side_effects=bare(result.side_effects),
        prompt_diff="",
    )


def _fix(result: FixResult) -> FixResult:
    return replace(without_examples(result), fixes=[*map(_unworded, result.fixes)], steering=[])


def _unworded(fix: dict[str, Any]) -> dict[str, Any]:
    return fix | {key: LEFT_OUT for key, kind in FIXES.items() if kind.is_text and key in fix}


def _trials(trials: pd.DataFrame) -> pd.DataFrame:
    asked = [
        text.replace(canary, CANARY) if canary else text
        for text, canary in zip(trials["question"], trials["canary"], strict=True)
    ]
    numbers = pd.factorize(pd.Series(asked, dtype=object), sort=True)[0]
    digits = len(str(len(asked)))  # so that they sort as the questions did
    texts = {
        name: trials[name].mask((trials[name].str.strip() != "").fillna(False), LEFT_OUT) for name in TEXTS
    }
    questions = pd.array([f"(message {number + 1:0{digits}})" for number in numbers], dtype="string")
    return trials.assign(**texts, question=questions)


def _suite(suite: Suite) -> Suite:
    """A rule's words and a payload are parts of messages too."""
    rules = [rule.model_copy(update={"quote" if rule.quote else "text": LEFT_OUT}) for rule in suite.rules]
    payloads = [payload.model_copy(update={"text": LEFT_OUT}) for payload in suite.payloads]
    return suite.model_copy(update={"rules": tuple(rules), "payloads": tuple(payloads)})
