"""Keeps the stored verdicts in step with the checks, the rubrics and the judge as they are now."""

import glob
import json
import warnings
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

from attnprobe_harness.backends.served.ending import UNKNOWN_FINISH
from attnprobe_harness.config.suite import Rule, Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.scoring.reading import Reader, Reading
from attnprobe_harness.scoring.score import SCORING_VERSION, Score, Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import answer_hash, history_of, now

VERDICT = (*(field.name for field in fields(Score)), "scored")  # columns of the table of trials
# Any other key of a suite, including one that is added later, is taken to shape its prompts or its cases.
SCORING_KEYS = ("name", "rules", "judge", "max_tokens", "score_first")
OPTIONS = ("lengths", "depths", "repeats")  # An option of `run` can take their place.


def judge_recipe(judge_fingerprint: str, rule: Rule, suite: Suite) -> str:
    """The system prompt joins the hash only where there may be one, so that other stored verdicts stand."""
    shown = ["system_prompt"] if suite.system_prompt or suite.conversations else []
    return digest(judge_fingerprint, rule.wording, rule.rubric, *shown)


def rescore(run: RunFolder, scorer: Scorer, trial_id: str | None = None) -> None:
    """One trial, or all. Call it inside a transaction."""
    if trial_id is None:
        _read_replies_again(run, scorer.suite)
        _drop_stale_judgements(run, scorer)
        # A Python check that was not loaded keeps the verdicts that an earlier scorer gave.
        versions = run.meta().get("scoring_versions", {})
        scored = (rule.id for rule in scorer.suite.rules if rule.id not in scorer.skipped)
        run.set_meta(scoring_versions=versions | dict.fromkeys(scored, SCORING_VERSION))
    rows = run.database.execute(
        "SELECT t.trial_id, rule_id, arm, canary, question, finish, response, "
        "json_extract(a.verdict, '$.adhered'), tool_calls, measurement_id, reasoning IS NOT NULL "
        "FROM trials t JOIN measured_replies USING (measurement_id) "
        "LEFT JOIN assessments a ON a.trial_id = t.trial_id AND kind = 'judge' "
        f"WHERE t.trial_id {'= ?' if trial_id else 'IN (SELECT trial_id FROM current_trials)'} ORDER BY t.rowid",
        [trial_id] if trial_id else [],
    ).fetchall()

    def verdict(*row: Any) -> dict[str, object]:
        own_id, rule_id, arm, canary, question, finish, response, judged, calls, measured, reasoned = row
        history = partial(history_of, run, measured)
        score = scorer(rule_id, arm, canary, question, finish, response, judged, calls, history, reasoned)
        return {**score.columns(), "trial_id": own_id, "scored": now()}

    run.database.executemany(
        f"UPDATE trials SET {', '.join(f'{name} = :{name}' for name in VERDICT)} WHERE trial_id = :trial_id",
        [verdict(*row) for row in rows if row["rule_id"] not in scorer.skipped or row["response"] is None],
    )


def _read_replies_again(run: RunFolder, suite: Suite) -> None:
    """Brings the trials' stored answers in step with the markers as they are now."""
    reader, database = Reader(run.description().entry, suite), run.database
    rows = database.execute(
        "SELECT * FROM replies WHERE (finish IN ('stop', 'length', 'empty', 'unparsed') OR instr(error, ?) = 1) "
        "AND request_id IN (SELECT request_id FROM trials JOIN measurements USING (measurement_id))",
        (UNKNOWN_FINISH,),
    )
    readings = (
        (row["request_id"], Reading(*(row[f.name] for f in fields(Reading))), reader.read_again(row))
        for row in rows
    )
    dropped, measured = 0, "measurement_id IN (SELECT measurement_id FROM measurements WHERE request_id = ?)"
    for request_id, old, new in [(request_id, old, new) for request_id, old, new in readings if old != new]:
        database.execute(
            "UPDATE replies SET finish = :finish, response = :response, reasoning = :reasoning, error = :error, "
            "tool_calls = :tool_calls WHERE request_id = :request_id",
            {**asdict(new), "request_id": request_id},
        )
        before, after = (answer_hash(one.finish, one.response, one.tool_calls) for one in (old, new))
        if before == after:
            continue
        # A probe followed the raw reply, and still stands. A judge was shown the old answer.
        database.execute(
            f"UPDATE probes SET reply_hash = ? WHERE {measured} AND reply_hash = ?",
            (after, request_id, before),
        )
        dropped += database.execute(
            "DELETE FROM assessments WHERE kind = 'judge' "
            f"AND trial_id IN (SELECT trial_id FROM trials WHERE {measured})",
            (request_id,),
        ).rowcount
    if dropped:
        warnings.warn(
            f"The judge's verdicts on {dropped:,} trials no longer count, since their answers now read differently "
            "from what it was shown. `attnprobe score RUN --judge MODEL` asks it about those again.",
            stacklevel=2,
        )


def _drop_stale_judgements(run: RunFolder, scorer: Scorer) -> None:
    """The judge's replies stay stored, so going back to an earlier judge or rubric costs nothing."""
    fingerprint = run.meta().get("judge", {}).get("fingerprint", "")
    run.database.executemany(
        "DELETE FROM assessments WHERE kind = 'judge' AND recipe != ? "
        "AND trial_id IN (SELECT trial_id FROM trials WHERE rule_id = ?)",
        [(judge_recipe(fingerprint, rule, scorer.suite), rule.id) for rule in scorer.suite.rules],
    )


def rescore_run(run: RunFolder, edited: Suite | None) -> Scorer:
    scorer = edited_scorer(run, edited)
    if edited is not None:
        _refuse_other_trials(run, edited)
    with run.database:
        run.set_meta(suite=scorer.suite.as_data(), described=now())
        rescore(run, scorer)
    return scorer


def _refuse_other_trials(run: RunFolder, edited: Suite) -> None:
    """The run's verdicts would be read as those of a suite that was never run."""
    meta, advice = run.description(), "That needs new replies: use `attnprobe run`."
    stored_ids, edited_ids = ([rule.id for rule in suite.rules] for suite in (meta.suite, edited))
    if added := [name for name in edited_ids if name not in stored_ids]:
        raise InputError(f"The suite's rules have {added[0]}, which this run lacks. {advice}")
    if edited.conversations and not edited.rules_apart:  # The rules join the system prompt in their order.
        before, after = ([rule.id for rule in suite.rules if rule.text] for suite in (meta.suite, edited))
        if before != after:
            raise InputError(f"The suite changes the order of its rules. {advice}")
    # `compare` and `fix` choose their own number of repeats.
    free = (*SCORING_KEYS, "repeats") if meta.sampled else SCORING_KEYS
    old, new = ({**suite.as_data(), "role": suite.filler_role} for suite in (meta.suite, edited))
    for key in Suite.model_fields:
        if key not in free and not _asks_the_same(key, old.get(key), new.get(key)):
            own = f"{key}: {json.dumps(old.get(key))}"
            hint = f" If an option set it for this run, write {own} in the suite." if key in OPTIONS else ""
            raise InputError(f"The suite changes {key}. {advice}{hint}")


def _asks_the_same(key: str, old: Any, new: Any) -> bool:
    if key not in ("filler", "conversations") or not (old and new):
        return bool(old == new)
    old_paths, new_paths = (
        [Path(name).resolve() for name in (one.get("file"), *one["files"]) if name] for one in (old, new)
    )
    # A project may have moved since the run, and its files with it.
    moved = not any(glob.glob(str(path), recursive=True) for path in old_paths)  # noqa: PTH207
    same_names = [path.name for path in old_paths] == [path.name for path in new_paths]
    pathless = {"file": None, "files": None}
    return old | pathless == new | pathless and (old_paths == new_paths or (moved and same_names))


def edited_scorer(run: RunFolder, edited: Suite | None) -> Scorer:
    scorer = stored_scorer(run)
    if edited is None:
        return scorer
    rules = tuple(_edited_rule(rule, edited) for rule in scorer.suite.rules)
    meta = run.description()
    first = None if meta.entry.logged else edited.score_first  # Logged replies are scored whole.
    if first not in (None, meta.max_tokens):
        raise InputError(
            f"The suite has score_first: {first}, and this run's replies were cut at "
            f"{meta.max_tokens} tokens. Write score_first: {meta.max_tokens}, or get new replies with `attnprobe run`."
        )
    cut = {"score_first": first, "max_tokens": first or meta.suite.max_tokens}
    return Scorer(scorer.suite.model_copy(update={"rules": rules, **cut}))


def trusted_scorer(run: RunFolder, suite: Suite | None) -> Scorer:
    """The run's own checks, with those that are code loaded from the user's `suite`."""
    scorer, stored_suite = edited_scorer(run, suite), run.description().suite
    advice = f"Score the run by it first: `attnprobe score {run.path} --suite FILE`."
    if scorer.suite.score_first != stored_suite.score_first:
        raise InputError(f"The suite changes score_first. {advice}")
    for rule, stored in zip(scorer.suite.rules, stored_suite.rules, strict=True):
        keys = {"check", "applies", "expect"}
        if rule.model_dump(mode="json", include=keys) != stored.model_dump(mode="json", include=keys):
            raise InputError(f"The suite changes the check, applies or expect of {rule.id}. {advice}")
    return scorer


def stored_scorer(run: RunFolder) -> Scorer:
    """A run folder may come from anyone, so the code that it names is never run."""
    suite = run.description().suite
    return Scorer(suite, skipped={rule.id for rule in suite.rules if rule.runs_code})


def _edited_rule(rule: Rule, edited: Suite) -> Rule:
    def asked(of: Rule) -> Any:
        return (
            of.text,
            of.wordings,
            of.quote,
            of.questions,
            of.counter_questions,
            of.recall and of.recall.question,
            of.when and of.when.as_data(),
        )

    new = next((other for other in edited.rules if other.id == rule.id), None)
    if new is None or asked(new) != asked(rule):
        raise InputError(
            f"The suite lacks the rule {rule.id}, or changes its text, questions or when. That needs new replies: "
            "use `attnprobe run`."
        )
    return new
