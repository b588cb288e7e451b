"""Scores a run's stored replies again, so that their verdicts match the current checks and judge.

A suite is the user's file of rules and their checks. A judge is a second model that assesses replies by a rubric.
"""

import glob
import json
import sqlite3
import warnings
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

from attnprobe_harness.backends.served.provider import UNKNOWN_FINISH
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.scoring.reading import Reading, ReplyReader
from attnprobe_harness.scoring.score import SCORING_VERSION, Score, Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.replies import answer_hash, history_of, timestamp_now

# Scoring sets these in the table of trials.
SCORE_COLUMNS = (*(field.name for field in fields(Score)), "scored")
# These keys of a suite can change with no new reply. Any other, including one that is added later, is taken to
# shape its prompts or its cases.
SCORING_KEYS = ("name", "rules", "judge", "max_tokens", "score_first")
KEYS_WITH_AN_OPTION = ("lengths", "depths", "repeats")  # Options of `attnprobe run` can override these.


def judge_config_hash(judge_fingerprint: str, rule: Rule, suite: Suite) -> str:
    """Return a hash of all that decides a judge's verdicts on a rule.

    The marker "system_prompt" is hashed only if the suite may have one, so that other suites keep the hashes
    that earlier releases stored.
    """
    shown = ["system_prompt"] if suite.system_prompt or suite.conversations else []
    return digest(judge_fingerprint, rule.wording, rule.rubric, *shown)


def rescore(run: RunFolder, scorer: Scorer, trial_id: str | None = None) -> None:
    """Score one stored trial again, or else all the current ones. Call it inside a transaction."""
    if trial_id is None:
        _read_replies_again(run, scorer.suite)
        _drop_stale_judgements(run, scorer)
        # A Python check that was not loaded keeps the verdicts that an earlier scorer gave.
        versions = run.meta().get("scoring_versions", {})
        scored = (rule.id for rule in scorer.suite.rules if rule.id not in scorer.skipped)
        run.set_meta(scoring_versions=versions | dict.fromkeys(scored, SCORING_VERSION))
    selection = "= ?" if trial_id else "IN (SELECT trial_id FROM current_trials)"
    rows = run.database.execute(
        "SELECT t.trial_id, rule_id, arm, canary, question, finish, response, tool_calls, measurement_id, "
        "json_extract(a.verdict, '$.adhered') AS judged, reasoning IS NOT NULL AS reasoned "
        "FROM trials t JOIN measured_replies USING (measurement_id) "
        "LEFT JOIN assessments a ON a.trial_id = t.trial_id AND kind = 'judge' "
        f"WHERE t.trial_id {selection} ORDER BY t.rowid",
        [trial_id] if trial_id else [],
    ).fetchall()
    # A trial with no answer takes its status from how the reply ended, so it needs no check.
    scorable = (row for row in rows if row["rule_id"] not in scorer.skipped or row["response"] is None)
    assignments = ", ".join(f"{name} = :{name}" for name in SCORE_COLUMNS)
    run.database.executemany(
        f"UPDATE trials SET {assignments} WHERE trial_id = :trial_id",
        [_new_score(run, scorer, row) for row in scorable],
    )


def _new_score(run: RunFolder, scorer: Scorer, row: sqlite3.Row) -> dict[str, object]:
    """Score a stored trial, and return its id with the new values of SCORE_COLUMNS."""
    score = scorer(
        rule_id=row["rule_id"],
        arm=row["arm"],
        canary=row["canary"],
        question=row["question"],
        finish=row["finish"],
        response=row["response"],
        judged=row["judged"],
        tool_calls=row["tool_calls"],
        history=partial(history_of, run, row["measurement_id"]),
        reasoned=row["reasoned"],
    )
    return {**score.columns(), "trial_id": row["trial_id"], "scored": timestamp_now()}


def _read_replies_again(run: RunFolder, suite: Suite) -> None:
    """Parse the trials' raw replies again, since the reasoning markers or the tools may have changed."""
    reader = ReplyReader(run.description().entry, suite)
    rows = run.database.execute(
        "SELECT * FROM replies WHERE (finish IN ('stop', 'length', 'empty', 'unparsed') OR instr(error, ?) = 1) "
        "AND request_id IN (SELECT request_id FROM trials JOIN measurements USING (measurement_id))",
        (UNKNOWN_FINISH,),
    )
    changed = []  # They are collected first, so that the table does not change under the query.
    for row in rows:
        old = Reading(**{field.name: row[field.name] for field in fields(Reading)})
        new = reader.read_again(row)
        if new != old:
            changed.append((row["request_id"], old, new))
    dropped = 0
    for request_id, old, new in changed:
        dropped += _replace_reading(run, request_id, old, new)
    if dropped:
        warnings.warn(
            f"The judge's verdicts on {dropped:,} trials no longer count, since their answers now read differently "
            "from what it was shown. `attnprobe score RUN --judge MODEL` asks it about those again.",
            stacklevel=2,
        )


def _replace_reading(run: RunFolder, request_id: str, old: Reading, new: Reading) -> int:
    """Store a reply's new reading, and return how many of the judge's verdicts that made invalid."""
    run.database.execute(
        "UPDATE replies SET finish = :finish, response = :response, reasoning = :reasoning, error = :error, "
        "tool_calls = :tool_calls WHERE request_id = :request_id",
        {**asdict(new), "request_id": request_id},
    )
    old_hash = answer_hash(old.finish, old.response, old.tool_calls)
    new_hash = answer_hash(new.finish, new.response, new.tool_calls)
    if old_hash == new_hash:
        return 0
    # A probe teacher-forced the raw reply, and still stands. A judge was shown the old answer.
    is_of_reply = "measurement_id IN (SELECT measurement_id FROM measurements WHERE request_id = ?)"
    run.database.execute(
        f"UPDATE probes SET reply_hash = ? WHERE {is_of_reply} AND reply_hash = ?",
        (new_hash, request_id, old_hash),
    )
    deleted = run.database.execute(
        "DELETE FROM assessments WHERE kind = 'judge' "
        f"AND trial_id IN (SELECT trial_id FROM trials WHERE {is_of_reply})",
        (request_id,),
    )
    return deleted.rowcount


def _drop_stale_judgements(run: RunFolder, scorer: Scorer) -> None:
    """Delete the verdicts that another judge gave, or that were given on another rubric.

    The judge's replies stay stored, so going back to an earlier judge or rubric costs nothing.
    """
    fingerprint = run.meta().get("judge", {}).get("fingerprint", "")
    run.database.executemany(
        "DELETE FROM assessments WHERE kind = 'judge' AND recipe != ? "
        "AND trial_id IN (SELECT trial_id FROM trials WHERE rule_id = ?)",
        [(judge_config_hash(fingerprint, rule, scorer.suite), rule.id) for rule in scorer.suite.rules],
    )


def rescore_run(run: RunFolder, edited: Suite | None) -> Scorer:
    """Score the whole run again, by the checks of the `edited` suite if there is one. Return the scorer."""
    scorer = edited_scorer(run, edited)
    if edited is not None:
        _refuse_other_trials(run, edited)
    with run.database:
        run.set_meta(suite=scorer.suite.as_data(), described=timestamp_now())
        rescore(run, scorer)
    return scorer


def _refuse_other_trials(run: RunFolder, edited: Suite) -> None:
    """Raise InputError if the edited suite asks for other trials than the run has.

    The run's verdicts would otherwise be read as those of a suite that was never run.
    """
    meta = run.description()
    advice = "That needs new replies: use `attnprobe run`."
    stored_ids = {rule.id for rule in meta.suite.rules}
    if added := [rule.id for rule in edited.rules if rule.id not in stored_ids]:
        raise InputError(f"The suite's rules have {added[0]}, which this run lacks. {advice}")
    for rule in edited.rules if meta.is_live else ():
        (stored,) = meta.suite.rules_named(rule.id)
        if _tests_other_replies(stored, rule, meta):
            raise InputError(
                f"The suite changes the kind or applies of {rule.id}, and so which replies of a live conversation "
                "it is tested on. Use `attnprobe run`, which asks only for those that the run lacks."
            )
    if edited.conversations and not edited.rules_apart:  # The rules join the system prompt in their order.
        old_order = [rule.id for rule in meta.suite.rules if rule.text]
        new_order = [rule.id for rule in edited.rules if rule.text]
        if old_order != new_order:
            raise InputError(f"The suite changes the order of its rules. {advice}")
    # `compare` and `fix` choose their own number of repeats.
    free_keys = (*SCORING_KEYS, "repeats") if meta.sampled else SCORING_KEYS
    old = {**meta.suite.as_data(), "role": meta.suite.filler_role}
    new = {**edited.as_data(), "role": edited.filler_role}
    if "history" not in edited.model_fields_set:  # A run keeps its own, as it does when it is resumed.
        new["history"] = old["history"]
    # A function of the application's may have moved, and what it returned is in the stored prompts.
    for key in meta.suite.application_functions.keys() & edited.application_functions.keys():
        new[key] = old[key]
    for key in Suite.model_fields:
        if key in free_keys or _is_same_setting(key, old.get(key), new.get(key)):
            continue
        message = f"The suite changes {key}. {advice}"
        if key in KEYS_WITH_AN_OPTION:
            message += (
                f" If an option set it for this run, write {key}: {json.dumps(old.get(key))} in the suite."
            )
        raise InputError(message)


def _tests_other_replies(stored: Rule, edited: Rule, meta: RunMeta) -> bool:
    """Return whether a live run's trials of a rule would mislead under its edited version."""
    if stored.questions:
        return bool(meta.tools["offered"]) and stored.is_followed_through != edited.is_followed_through
    # A prohibition's cells hold the unlisted turns too. A new prohibition is held to those as history.
    return isinstance(meta.suite.turns, tuple) and stored.kind == "prohibition" != edited.kind


def _is_same_setting(key: str, old: Any, new: Any) -> bool:
    """Return whether two values of a suite's key lead to the same trials, allowing for files that have moved."""
    if key not in ("filler", "conversations") or not (old and new):
        return bool(old == new)
    old_paths = _source_paths(old)
    new_paths = _source_paths(new)
    # A project may have moved since the run, and its files with it.
    moved = not any(glob.glob(str(path), recursive=True) for path in old_paths)  # noqa: PTH207
    same_names = [path.name for path in old_paths] == [path.name for path in new_paths]
    same_files = old_paths == new_paths or (moved and same_names)
    no_paths = {"file": None, "files": None}
    if isinstance(old.get("format"), dict) and isinstance(new.get("format"), dict):
        no_paths["format"] = None  # The function may have moved too, and what it read is stored.
    return same_files and (old | no_paths) == (new | no_paths)


def _source_paths(setting: dict[str, Any]) -> list[Path]:
    """Return the absolute paths or patterns that a suite's `filler` or `conversations` names."""
    return [Path(name).resolve() for name in (setting.get("file"), *setting["files"]) if name]


def edited_scorer(run: RunFolder, edited: Suite | None) -> Scorer:
    """Return a scorer for the run's suite, with the checks and `score_first` of any `edited` suite."""
    scorer = stored_scorer(run)
    if edited is None:
        return scorer
    rules = tuple(_edited_rule(rule, edited) for rule in scorer.suite.rules)
    _refuse_other_retries(scorer.suite, edited)
    meta = run.description()
    score_first = None if meta.entry.logged else edited.score_first  # Logged replies are scored whole.
    if score_first not in (None, meta.max_tokens):
        raise InputError(
            f"The suite has score_first: {score_first}, and this run's replies were cut at "
            f"{meta.max_tokens} tokens. Write score_first: {meta.max_tokens}, or get new replies with `attnprobe run`."
        )
    reply_length = {"score_first": score_first, "max_tokens": score_first or meta.suite.max_tokens}
    return Scorer(scorer.suite.model_copy(update={"rules": rules, **reply_length}))


def _refuse_other_retries(stored: Suite, edited: Suite) -> None:
    """Raise InputError if the edit changes a check by which replies were asked for again."""
    for rule_id in (entry.rule for entry in stored.fixes if entry.retry):
        (old,), (new,) = stored.rules_named(rule_id), edited.rules_named(rule_id)
        if _reply_checks(old) != _reply_checks(new):
            raise InputError(
                f"The suite changes the check of {rule_id}, which decided what was retried. Use `attnprobe run`."
            )


def _reply_checks(rule: Rule) -> dict[str, Any]:
    return rule.model_dump(mode="json", include={"check", "applies", "kind"})


def trusted_scorer(run: RunFolder, suite: Suite | None) -> Scorer:
    """Return a scorer for the run's checks that loads Python checks from the user's `suite`, never from the run.

    Raise InputError if that suite would score otherwise than the stored verdicts were scored.
    """
    scorer = edited_scorer(run, suite)
    stored_suite = run.description().suite
    advice = f"Score the run by it first: `attnprobe score {run.path} --suite FILE`."
    if scorer.suite.score_first != stored_suite.score_first:
        raise InputError(f"The suite changes score_first. {advice}")
    for rule, stored in zip(scorer.suite.rules, stored_suite.rules, strict=True):
        keys = {"check", "applies", "expect"}
        if rule.model_dump(mode="json", include=keys) != stored.model_dump(mode="json", include=keys):
            raise InputError(f"The suite changes the check, applies or expect of {rule.id}. {advice}")
    return scorer


def trusted_suite(run: RunFolder, given: Suite | None) -> Suite:
    """Return the run's suite, to plan new trials with. All of its code comes from the suite that the user has `given`.

    Raise InputError if it has code and none is given, since code that a run folder names is never run.
    """
    suite = trusted_scorer(run, given).suite
    advice = "and code that a run folder names is never run. Pass --suite."
    if given is None:
        for rule in suite.rules:
            if any(check.runs_code for check in rule.all_checks):
                raise InputError(f"{rule.id} has a Python check, {advice}")
    functions = {}
    for key in suite.application_functions:
        if given is None or key not in given.application_functions:
            raise InputError(f"The run's {key} is a Python function, {advice}")
        functions[key] = getattr(given, key)
    if suite.conversations and suite.conversations.runs_code:
        if not (given and given.conversations and given.conversations.runs_code):
            raise InputError(f"The run's log format is a Python function, {advice}")
        functions["conversations"] = suite.conversations.model_copy(
            update={"format": given.conversations.format}
        )
    return suite.model_copy(update=functions)


def stored_scorer(run: RunFolder) -> Scorer:
    """Return a scorer for the run's stored suite, which skips the rules that are checked by Python code.

    A run folder may come from anyone, so the code that it names is never run.
    """
    suite = run.description().suite
    return Scorer(suite, skipped={rule.id for rule in suite.rules if rule.runs_code})


def _edited_rule(rule: Rule, edited: Suite) -> Rule:
    """Return the edited suite's version of a rule. Raise InputError unless it leads to the same prompts."""
    new = next((other for other in edited.rules if other.id == rule.id), None)
    if new is None or _prompt_parts(new) != _prompt_parts(rule):
        raise InputError(
            f"The suite lacks the rule {rule.id}, or changes its text, questions or when. That needs new replies: "
            "use `attnprobe run`."
        )
    return new


def _prompt_parts(rule: Rule) -> tuple[object, ...]:
    """Return the parts of a rule that decide which prompts are sent."""
    recall_question = rule.recall.question if rule.recall else None
    when = rule.when.as_data() if rule.when else None
    return rule.text, rule.wordings, rule.quote, rule.questions, rule.counter_questions, recall_question, when
