"""Joins shards, or runs of one suite, into one run. No source is changed.

A shard is one process's share of a run. A folder's meta is its key-value table that describes the run. A case is
a question that the suite plans to ask, and a trial is a case with its reply and verdict.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attnprobe_harness.config.suite import read_stored_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.folder import RunFolder, open_run, private_copy
from attnprobe_harness.store.replies import (
    RETRIED_STATUSES,
    copy_attention,
    copy_measured,
    find_measured,
    raw_reply,
)
from attnprobe_harness.store.shards import (
    Shard,
    holds_run,
    open_shard,
    run_state_hash,
    shard_folders,
    unmerged_shards,
)
from attnprobe_harness.store.trials import (
    add_history_tests,
    change_cases,
    copy_newer_designs,
    refuse_another_model,
)
from attnprobe_harness.store.verdicts import SCORE_COLUMNS, rescore, stored_scorer
from attnprobe_harness.trials.case import is_planned

StoredMeta = dict[str, Any]
# These meta keys are not copied with a suite. They belong to one folder, or are merged by rules of their own.
PER_FOLDER_META = ("run_id", "shard", "merged", "probe", "explain", "history_tests")


def merge(sources: Sequence[Path], out: Path) -> list[str]:
    """Join the sources and their shards into `out`, and return a warning for each stale or missing shard."""
    folders = {path.resolve(): path for path in (*sources, out)}
    metas: dict[Path, StoredMeta] = {}
    folder_by_plan: dict[str | None, Path] = {}
    for folder in folders.values():
        folder_metas = _metas_with_shards(folder, required=folder != out or out in sources)
        metas |= folder_metas
        if newest := _newest(folder_metas):
            folder_by_plan[_plan_id(newest)] = folder
    if len(folder_by_plan) > 1:
        first, second, *_ = folder_by_plan.values()
        raise InputError(
            f"{first} and {second} were run with different suites, models or settings, so they are not parts "
            "of one run."
        )
    if not folder_by_plan:
        raise InputError(f"{sources[0]} holds no run yet.")
    with open_run(out, create=True) as run:
        _join(run, {path: meta for path, meta in metas.items() if path != out})
    (plan_id,) = folder_by_plan
    return _shard_warnings(metas, plan_id)


@contextmanager
def open_to_write(folder: Path, shard: Shard | None = None, create: bool = False) -> Iterator[RunFolder]:
    """Open one shard of a run to write, or else the whole run, with its shards' new work merged in."""
    if shard:
        with open_shard(folder, shard) as run:
            yield run
        return
    with open_run(folder, write=True, create=create or bool(shard_folders(folder))) as run:
        if metas := {path: _read_meta(path) for path in unmerged_shards(run)}:
            _join(run, metas)
        yield run


def _metas_with_shards(path: Path, required: bool) -> dict[Path, StoredMeta]:
    """Return the meta of the folder's run and of each of its shards. If `required`, it must hold one of them."""
    members = [path] if holds_run(path) else []
    members += shard_folders(path)
    if required and not members:
        members = [path]  # Opening it raises the error that says what is wrong.
    return {member: _read_meta(member) for member in members}


def _read_meta(path: Path) -> StoredMeta:
    with open_run(path) as run:
        return run.meta()


def _newest(metas: dict[Path, StoredMeta]) -> StoredMeta | None:
    """Return the meta whose suite was run or scored last, or None if none has a suite."""
    described = (meta for meta in metas.values() if "suite" in meta)
    return max(described, key=lambda meta: meta["described"], default=None)


def _plan_id(meta: StoredMeta) -> str | None:
    """Return a hash of the suite and its cases, which is equal for all the parts of one run.

    The paths of the filler and of the logs are left out, since they may differ between machines. Their text
    is in the cases' config hashes.
    """
    if "suite" not in meta:
        return None
    # Validating it fills in the keys that an earlier release lacked.
    suite = read_stored_suite(meta["suite"], "suite").as_data()
    return digest(meta["cases"], {key: suite[key] for key in suite if key not in ("filler", "conversations")})


def _join(run: RunFolder, metas: dict[Path, StoredMeta]) -> None:
    """Copy into the run whatever it lacks from the folders in `metas`, and score it again.

    The suite that was run last stands, as it does when a suite is edited and run into the same folder.
    """
    all_metas = {run.path: run.meta(), **metas}
    newest = _newest(all_metas)
    if newest is None:
        return
    for path in all_metas:
        with open_run(path) as member:
            refuse_another_model(member, newest["entry"])
    # A SQLite cache spill takes the exclusive lock early, which would shut out the shards that read this run.
    run.database.execute("PRAGMA cache_spill = OFF")
    with run.database:
        newest_path = next(path for path, meta in all_metas.items() if meta is newest)
        if newest_path != run.path:
            with _snapshot(newest_path) as source:
                _copy_suite(run, source)
        merged = set(run.meta().get("merged", ()))
        # A shard with no suite holds only probes or interventions. It goes last, since they need their replies.
        for path in sorted(metas, key=lambda path: "suite" not in metas[path]):
            with _snapshot(path) as source:
                if (state := run_state_hash(source)) not in merged:
                    _copy_results(run, source)
                    merged |= {state, *source.meta().get("merged", ())}
        run.set_meta(merged=sorted(merged))
        if probes := [meta["probe"] for meta in all_metas.values() if "probe" in meta]:
            run.set_meta(probe=max(probes, key=lambda probe: probe["described"]))
        rescore(run, stored_scorer(run))


@contextmanager
def _snapshot(path: Path) -> Iterator[RunFolder]:
    """Open a copy of a folder's database, so that a running shard is neither held up nor read half way."""
    with open_run(path) as live, private_copy(live.database) as copy:
        yield RunFolder(path, copy)


def _copy_suite(run: RunFolder, source: RunFolder) -> None:
    """Give the run the description of `source`, and its cases too if they differ from the run's."""
    meta = source.meta()
    if _plan_id(meta) != _plan_id(run.meta()):
        run.set_meta(merged=[])
        run.database.execute("DELETE FROM cases")
        run.database.execute("DELETE FROM assessments WHERE kind = 'self'")
        for case in source.database.execute("SELECT * FROM cases ORDER BY rowid"):
            run.insert("cases", {**case, "trial_id": None})
    run.set_meta(**{key: value for key, value in meta.items() if key not in PER_FOLDER_META})


def _copy_results(run: RunFolder, source: RunFolder) -> None:
    """Copy one source's replies, probes, planned interventions, trials, assessments and labels."""
    conflicting_ids = _copy_measurements(run, source)
    _copy_probes(run, source)
    copy_newer_designs(run, source)
    source_meta = source.meta()
    add_history_tests(run, source_meta.get("history_tests", {}))
    has_same_plan = _plan_id(run.meta()) == _plan_id(source_meta)
    assessment_kinds = ["self", "judge"] if _share_judge(run, source_meta) else ["self"]
    if has_same_plan and source.description().is_live:
        _copy_case_changes(run, source)
    current_ids = {trial_id for (trial_id,) in source.database.execute("SELECT trial_id FROM current_trials")}
    for trial in source.database.execute("SELECT * FROM trials"):
        if trial["measurement_id"] in conflicting_ids:
            continue  # The first answer stands, and must not take a verdict that was given on another.
        if has_same_plan and trial["trial_id"] in current_ids:
            _copy_current_trial(run, source, trial, assessment_kinds)
        else:
            run.insert("trials", dict(trial), keep_existing=True)
        _copy_review(run, source, trial["trial_id"], source_meta["run_id"])


def _copy_case_changes(run: RunFolder, source: RunFolder) -> None:
    """Give the run the cases that the source's live conversations have added, and drop those that they have dropped."""
    source_ids = set()
    for case in source.database.execute("SELECT * FROM cases ORDER BY rowid"):
        source_ids.add(case["case_id"])
        if not is_planned(case["case_id"]):
            run.insert("cases", {**case, "trial_id": None}, keep_existing=True)
    without_trial = [
        case_id for (case_id,) in run.database.execute("SELECT case_id FROM cases WHERE trial_id IS NULL")
    ]
    change_cases(
        run, (), [case_id for case_id in without_trial if is_planned(case_id) and case_id not in source_ids]
    )


def _copy_measurements(run: RunFolder, source: RunFolder) -> set[str]:
    """Copy the replies that the run lacks. Return the measurement ids for which the two hold different replies."""
    conflicting_ids = set()
    copied_chunks: dict[int, int] = {}
    rows = source.database.execute("SELECT measurement_id, request_id FROM measurements")
    for measurement_id, request_id in rows:
        stored = find_measured(run, measurement_id)
        if stored is None:
            copy_measured(source, run, measurement_id, copied_chunks)
        elif raw_reply(run, stored.request_id) != raw_reply(source, request_id):
            conflicting_ids.add(measurement_id)
    return conflicting_ids


def _copy_probes(run: RunFolder, source: RunFolder) -> None:
    """Copy each probe (a recording of attention) whose reply is the same as the one that the run holds."""
    for probe in source.database.execute("SELECT * FROM probes"):
        stored = find_measured(run, probe["measurement_id"])
        if stored and stored.hash == probe["reply_hash"]:
            copy_attention(source, run, probe["measurement_id"], probe["recipe"])
            run.insert("probes", dict(probe))


def _share_judge(run: RunFolder, source_meta: StoredMeta) -> bool:
    """Give the run the source's judge if it has none, and return whether the two now have the same one."""
    if "judge" not in source_meta:
        return False
    judge = run.meta().get("judge") or source_meta["judge"]
    if judge["fingerprint"] != source_meta["judge"]["fingerprint"]:
        return False
    run.set_meta(judge=judge)
    return True


def _copy_current_trial(run: RunFolder, source: RunFolder, trial: sqlite3.Row, kinds: list[str]) -> None:
    """Copy a trial of the current suite, link its case to it, and copy its assessments of those `kinds`."""
    # A Python check is not run again here, so its later verdict must outlast the shard's.
    later_score = run.database.execute(
        f"SELECT {', '.join(SCORE_COLUMNS)} FROM trials "
        f"WHERE trial_id = ? AND scored > ? AND status NOT IN {RETRIED_STATUSES}",
        (trial["trial_id"], trial["scored"]),
    ).fetchone()
    run.insert("trials", {**trial, **(later_score or {})})
    run.database.execute(
        "UPDATE cases SET trial_id = :trial_id, cell = :cell WHERE case_id = :case_id", dict(trial)
    )
    for row in source.database.execute("SELECT * FROM assessments WHERE trial_id = ?", (trial["trial_id"],)):
        if row["kind"] in kinds:
            run.insert("assessments", dict(row), keep_existing=row["status"] in RETRIED_STATUSES)


def _copy_review(run: RunFolder, source: RunFolder, trial_id: str, run_id: str) -> None:
    """Copy a trial's review label, unless the run has a later one, and its sampling stratum."""
    for label in source.database.execute("SELECT * FROM labels WHERE trial_id = ?", (trial_id,)):
        run.database.execute(
            "DELETE FROM labels WHERE trial_id = ? AND timestamp < ?", (trial_id, label["timestamp"])
        )
        run.insert("labels", dict(label), keep_existing=True)
    for (stratum,) in source.database.execute("SELECT stratum FROM strata WHERE trial_id = ?", (trial_id,)):
        # Each source drew its own sample, at its own rate.
        run.insert("strata", {"trial_id": trial_id, "stratum": f"{run_id} {stratum}"})


def _shard_warnings(metas: dict[Path, StoredMeta], plan_id: str | None) -> list[str]:
    """Return a warning for each shard run with other settings, and for shards that are missing, such as 2/4."""
    shard_metas = {path: meta for path, meta in metas.items() if "shard" in meta}
    warnings = [
        f"{path} was run with an earlier suite or other settings."
        for path, meta in shard_metas.items()
        if _plan_id(meta) not in (plan_id, None)
    ]
    present = {Shard.parse(meta["shard"]) for meta in shard_metas.values()}
    for count in sorted({shard.count for shard in present}):
        expected = [Shard(index, count) for index in range(count)]
        if absent := [str(shard) for shard in expected if shard not in present]:
            warnings.append(f"Shards not found: {', '.join(absent)}.")
    return warnings
