"""Keeps the record of an adaptive sweep on live conversations, each round of which holds them for only some cases.

Such a sweep leaves cases without a trial for two reasons. It has no need of those that it skips. Others it asked for,
and their conversation ended before they came. Those are missing, as they would be in a plain sweep.
"""

from collections.abc import Sequence

from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.trials.arms import BASELINE, HISTORY, SWEEP
from attnprobe_harness.trials.case import Case


def end_adaptive_round(run: RunFolder, cases: Sequence[Case]) -> None:
    """Record which of the round's cases their conversation never came to, and keep each reply in one arm only."""
    asked = run.meta().get("unreached_cases", {}) | {case.id: case.context.config_hash for case in cases}
    with run.transaction():
        run.set_meta(unreached_cases=_without_trial(run, asked))
        for rule_id in {case.context.rule.id for case in cases if not case.context.rule.questions}:
            _drop_tested_history(run, rule_id)


def unreached_cases(run: RunFolder) -> set[str]:
    """Return the ids of the cases that an adaptive sweep asked for, and whose conversation ended before them."""
    return set(_without_trial(run, run.meta().get("unreached_cases", {})))


def _without_trial(run: RunFolder, config_hashes: dict[str, str]) -> dict[str, str]:
    """Return those of the cases, given as a config hash by id, that the run still has and that lack a trial."""
    if not config_hashes:
        return {}
    rows = run.database.execute("SELECT case_id, recipe FROM cases WHERE trial_id IS NULL")
    return {
        case_id: config_hash for case_id, config_hash in rows if config_hashes.get(case_id) == config_hash
    }


def _drop_tested_history(run: RunFolder, rule_id: str) -> None:
    """Remove the rule's trials of the history whose reply a cell tests, which another round has played through."""
    query = """
        SELECT c.trial_id, c.arm, measurement_id, json_extract(c.cell, '$.repeat', '$.turn', '$.step')
        FROM cases c JOIN trials USING (trial_id) WHERE c.rule_id = ?
    """
    rows = run.database.execute(query, (rule_id,)).fetchall()
    tested = {(reply, place) for _, arm, reply, place in rows if arm in (SWEEP, BASELINE)}
    copies = [
        (trial_id,) for trial_id, arm, reply, place in rows if arm == HISTORY and (reply, place) in tested
    ]
    run.database.executemany("DELETE FROM cases WHERE trial_id = ?", copies)
    run.database.executemany("DELETE FROM trials WHERE trial_id = ?", copies)
