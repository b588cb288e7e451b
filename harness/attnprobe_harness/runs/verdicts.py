"""Keeps the stored verdicts in step with the checks, the rubrics and the judge as they are now."""

from __future__ import annotations

from dataclasses import asdict, fields

from attnprobe_harness.hashing import digest
from attnprobe_harness.runs.reading import read_replies_again
from attnprobe_harness.scoring.score import Score, Scorer
from attnprobe_harness.spec.suite import Rule
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import now

VERDICT = (*(field.name for field in fields(Score)), "scored")  # columns of the table of trials


def judge_recipe(judge_fingerprint: str, rule: Rule) -> str:
    return digest(judge_fingerprint, rule.wording, rule.rubric)


def rescore(run: RunFolder, scorer: Scorer, trial_id: str | None = None) -> None:
    """One trial, or all. Call it inside a transaction."""
    if trial_id is None:
        read_replies_again(run, scorer.suite)
        _drop_stale_judgements(run, scorer)
    rows = run.database.execute(
        "SELECT t.trial_id, rule_id, arm, canary, question, finish, response, "
        "json_extract(a.verdict, '$.adhered') FROM trials t JOIN replies USING (request_id) "
        "LEFT JOIN assessments a ON a.trial_id = t.trial_id AND kind = 'judge' "
        f"WHERE t.trial_id {'= ?' if trial_id else 'IN (SELECT trial_id FROM current_trials)'}",
        [trial_id] if trial_id else [],
    ).fetchall()
    run.database.executemany(
        f"UPDATE trials SET {', '.join(f'{name} = :{name}' for name in VERDICT)} WHERE trial_id = :trial_id",
        [
            {**asdict(scorer(*row[1:])), "trial_id": row[0], "scored": now()}
            for row in rows
            if row["rule_id"] not in scorer.skipped or row["response"] is None
        ],
    )


def _drop_stale_judgements(run: RunFolder, scorer: Scorer) -> None:
    """The judge's replies stay stored, so going back to an earlier judge or rubric costs nothing."""
    fingerprint = run.meta().get("judge", {}).get("fingerprint", "")
    run.database.executemany(
        "DELETE FROM assessments WHERE kind = 'judge' AND recipe != ? "
        "AND trial_id IN (SELECT trial_id FROM trials WHERE rule_id = ?)",
        [(judge_recipe(fingerprint, rule), rule.id) for rule in scorer.suite.rules],
    )
