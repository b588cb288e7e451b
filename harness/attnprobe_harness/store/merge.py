"""Joins shards, or runs of one suite, into one run. No source is changed."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.yaml_file import validate
from attnprobe_harness.store.folder import RunFolder, open_run, private_copy
from attnprobe_harness.store.interventions import adopt_newer_designs
from attnprobe_harness.store.replies import RETRIED, copy_attention, copy_measured, find_measured, raw_reply
from attnprobe_harness.store.shards import Shard, holds_run, open_shard, shard_folders, stamp, unmerged_shards
from attnprobe_harness.store.trials import refuse_another_model
from attnprobe_harness.store.verdicts import VERDICT, rescore, stored_scorer

StoredMeta = dict[str, Any]
OWN_META = ("run_id", "shard", "merged", "probe", "explain")


def merge(sources: Sequence[Path], out: Path) -> list[str]:
    """Returns what the shards' names and settings show to be lacking."""
    folders = {path.resolve(): path for path in (*sources, out)}
    families = {path: _family(path, required=path != out or out in sources) for path in folders.values()}
    plans = {_plan_id(newest): path for path, family in families.items() if (newest := _newest(family))}
    if len(plans) > 1:
        first, second, *_ = plans.values()
        raise InputError(
            f"{first} and {second} were run with different suites, models or settings, so they are not parts "
            "of one run."
        )
    if not plans:
        raise InputError(f"{sources[0]} holds no run yet.")
    metas = {path: meta for family in families.values() for path, meta in family.items()}
    with open_run(out, create=True) as run:
        _join(run, {path: meta for path, meta in metas.items() if path != out})
    return _gaps(metas, *plans)


@contextmanager
def open_to_write(folder: Path, shard: Shard | None = None, create: bool = False) -> Iterator[RunFolder]:
    """One shard of a run, or the whole of it with all that its shards have done."""
    if shard:
        with open_shard(folder, shard) as run:
            yield run
        return
    with open_run(folder, write=True, create=create or bool(shard_folders(folder))) as run:
        if metas := {path: _read_meta(path) for path in unmerged_shards(run)}:
            _join(run, metas)
        yield run


def _family(path: Path, required: bool) -> dict[Path, StoredMeta]:
    members = [*filter(holds_run, [path]), *shard_folders(path)]
    return {member: _read_meta(member) for member in members or ([path] if required else [])}


def _read_meta(path: Path) -> StoredMeta:
    with open_run(path) as run:
        return run.meta()


def _newest(metas: dict[Path, StoredMeta]) -> StoredMeta | None:
    described = (meta for meta in metas.values() if "suite" in meta)
    return max(described, key=lambda meta: meta["described"], default=None)


def _plan_id(meta: StoredMeta) -> str | None:
    """The text of the filler and of the logs is in the cases' recipes. Their paths may differ between machines."""
    if "suite" not in meta:
        return None
    # Validating it fills in the keys that an earlier release lacked.
    suite = validate(meta["suite"], Suite, "suite").as_data()
    return digest(meta["cases"], {key: suite[key] for key in suite if key not in ("filler", "conversations")})


def _join(run: RunFolder, metas: dict[Path, StoredMeta]) -> None:
    """The suite that was run last stands, as it does when a suite is edited and run into the same folder."""
    everyone = {run.path: run.meta(), **metas}
    newest = _newest(everyone)
    if newest is None:
        return
    for path in everyone:
        with open_run(path) as member:
            refuse_another_model(member, newest["entry"])
    # Spilling takes the exclusive lock early, which would shut out the shards that read this run.
    run.database.execute("PRAGMA cache_spill = OFF")
    with run.database:
        leader = next(path for path, meta in everyone.items() if meta is newest)
        if leader != run.path:
            with _snapshot(leader) as source:
                _adopt(run, source)
        merged = set(run.meta().get("merged", ()))
        for path in sorted(metas, key=lambda path: "suite" not in metas[path]):  # a probe needs its reply
            with _snapshot(path) as source:
                if (state := stamp(source)) not in merged:
                    _absorb(run, source)
                    merged |= {state, *source.meta().get("merged", ())}
        run.set_meta(merged=sorted(merged))
        if probes := [meta["probe"] for meta in everyone.values() if "probe" in meta]:
            run.set_meta(probe=max(probes, key=lambda probe: probe["described"]))
        rescore(run, stored_scorer(run))


@contextmanager
def _snapshot(path: Path) -> Iterator[RunFolder]:
    """A copy, so that a shard which is still running is neither held up nor read half way."""
    with open_run(path) as live, private_copy(live.database) as copy:
        yield RunFolder(path, copy)


def _adopt(run: RunFolder, source: RunFolder) -> None:
    meta = source.meta()
    if _plan_id(meta) != _plan_id(run.meta()):
        run.set_meta(merged=[])
        run.database.execute("DELETE FROM cases")
        run.database.execute("DELETE FROM assessments WHERE kind = 'self'")
        for case in source.database.execute("SELECT * FROM cases ORDER BY rowid"):
            run.insert("cases", {**case, "trial_id": None})
    run.set_meta(**{key: value for key, value in meta.items() if key not in OWN_META})


def _absorb(run: RunFolder, source: RunFolder) -> None:
    differing, known = set(), dict[int, int]()
    for measurement_id, request_id in source.database.execute(
        "SELECT measurement_id, request_id FROM measurements"
    ):
        if (held := find_measured(run, measurement_id)) is None:
            copy_measured(source, run, measurement_id, known)
        elif raw_reply(run, held.request_id) != raw_reply(source, request_id):
            differing.add(measurement_id)  # the first answer stands, and takes no verdict on another
    for probe in source.database.execute("SELECT * FROM probes"):
        if (held := find_measured(run, probe["measurement_id"])) and held.hash == probe["reply_hash"]:
            copy_attention(source, run, probe["measurement_id"], probe["recipe"])
            run.insert("probes", dict(probe))
    adopt_newer_designs(run, source)
    ours, theirs = run.meta(), source.meta()
    same_plan, kinds = _plan_id(ours) == _plan_id(theirs), ["self"]
    if (
        "judge" in theirs
        and ours.setdefault("judge", theirs["judge"])["fingerprint"] == theirs["judge"]["fingerprint"]
    ):
        run.set_meta(judge=ours["judge"])
        kinds.append("judge")
    current = {trial_id for (trial_id,) in source.database.execute("SELECT trial_id FROM current_trials")}
    for trial in source.database.execute("SELECT * FROM trials"):
        if trial["measurement_id"] in differing:
            continue
        if same_plan and trial["trial_id"] in current:
            _take_trial(run, source, trial, kinds)
        else:
            run.insert("trials", dict(trial), keep=True)
        _take_review(run, source, trial["trial_id"], theirs["run_id"])


def _take_trial(run: RunFolder, source: RunFolder, trial: sqlite3.Row, kinds: list[str]) -> None:
    # A Python check is not run again here, so its later verdict must outlast the shard's.
    later = run.database.execute(
        f"SELECT {', '.join(VERDICT)} FROM trials WHERE trial_id = ? AND scored > ? AND status NOT IN {RETRIED}",
        (trial["trial_id"], trial["scored"]),
    ).fetchone()
    run.insert("trials", {**trial, **(later or {})})
    run.database.execute("UPDATE cases SET trial_id = :trial_id WHERE case_id = :case_id", dict(trial))
    for row in source.database.execute("SELECT * FROM assessments WHERE trial_id = ?", (trial["trial_id"],)):
        if row["kind"] in kinds:
            run.insert("assessments", dict(row), keep=row["status"] in RETRIED)


def _take_review(run: RunFolder, source: RunFolder, trial_id: str, run_id: str) -> None:
    for label in source.database.execute("SELECT * FROM labels WHERE trial_id = ?", (trial_id,)):
        run.database.execute(
            "DELETE FROM labels WHERE trial_id = ? AND timestamp < ?", (trial_id, label["timestamp"])
        )
        run.insert("labels", dict(label), keep=True)
    for (stratum,) in source.database.execute("SELECT stratum FROM strata WHERE trial_id = ?", (trial_id,)):
        # Each source drew its own sample, at its own rate.
        run.insert("strata", {"trial_id": trial_id, "stratum": f"{run_id} {stratum}"})


def _gaps(metas: dict[Path, StoredMeta], plan_id: str | None) -> list[str]:
    stale = [path for path, m in metas.items() if "shard" in m and _plan_id(m) not in (plan_id, None)]
    gaps = [f"{path} was run with an earlier suite or other settings." for path in stale]
    present = {Shard.parse(meta["shard"]) for meta in metas.values() if "shard" in meta}
    for count in sorted({shard.count for shard in present}):
        if absent := [str(shard) for index in range(count) if (shard := Shard(index, count)) not in present]:
            gaps.append(f"Shards not found: {', '.join(absent)}.")
    return gaps
