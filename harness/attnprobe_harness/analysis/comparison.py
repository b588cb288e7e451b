"""Several runs side by side: each rule's findings, and its change from the first run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from attnprobe_harness.analysis.change import Change
from attnprobe_harness.analysis.findings.rule import RuleFindings, rule_findings
from attnprobe_harness.analysis.pairing import has_skipped, planned, swept, unlike_settings, unlike_tests
from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.stats.differences import Difference
from attnprobe_harness.store.tables import RunTables


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    name: str
    tables: RunTables  # of this rule's shared cases alone
    found: RuleFindings
    difference: Difference | None  # from the first entry
    step: Difference | None  # from the one before it

    @property
    def timestamp(self) -> str | None:
        """Of its last reply."""
        return self.tables.trials["timestamp"].max() if len(self.tables.trials) else None

    @property
    def prompt_version(self) -> str | None:
        return next(iter(self.tables.trials["prompt_version"]), None)


@dataclass(frozen=True, slots=True)
class Comparison:
    rules: dict[str, list[Entry]]  # in the order given
    notes: list[str]


def compare(runs: Mapping[str, RunTables], min_drop: float) -> Comparison:
    cases = {name: planned(tables) for name, tables in runs.items()}
    maps = {name: by_rule(result_grids(tables)) for name, tables in runs.items()}
    rules, notes = {}, [*_unlike(runs), *_gaps(runs)]
    for rule_id in dict.fromkeys(rule for of_run in cases.values() for rule in of_run):
        if partial := [name for name, tables in runs.items() if has_skipped(tables, rule_id)]:
            notes.append(
                f"{rule_id} is not compared: {partial[0]} is an adaptive sweep. A plain run fills in its grid."
            )
            continue
        own = {name: of_run[rule_id] for name, of_run in cases.items() if rule_id in of_run}
        if lacking := [name for name in runs if name not in own]:
            notes.append(f"{rule_id} is not in {', '.join(lacking)}.")
        first = next(iter(own))
        rule, in_chats = maps[first][rule_id][0].rule, all(runs[name].meta.replayed for name in own)
        paired = all(Change(rule, rows, own[first], in_chats).is_paired for rows in own.values())
        if paired:
            # A run that errs on its hardest cells would look the better for it.
            shared, joined = _shared({name: rows.dropna(subset="adhered") for name, rows in own.items()})
            notes += _left_out(rule_id, own, shared, joined)
            own = {name: own[name][own[name]["case_id"].isin(shared)] for name in joined}
        if len(own) < 2:
            continue
        entries, earlier = list[Entry](), list[pd.DataFrame]()
        for name, rows in own.items():
            tables = _narrowed(runs[name], rule_id, rows)
            found = rule_findings(maps[name][rule_id], tables.meta.suite.moves, min_drop)
            change, step = (
                Change(rule, rows, earlier[at], in_chats).difference() if earlier else None for at in (0, -1)
            )
            entries.append(
                Entry(
                    name, tables, _on_shared_cases(found, tables, min_drop) if paired else found, change, step
                )
            )
            earlier.append(rows)
        rules[rule_id] = entries
    return Comparison(rules, notes)


def _on_shared_cases(whole: RuleFindings, shared: RunTables, min_drop: float) -> RuleFindings:
    """The scores are those of the shared cases. The verdict stays the run's own, as its report gives it."""
    found = rule_findings(result_grids(shared), shared.meta.suite.moves, min_drop)
    return replace(found, verdict=whole.verdict, placement=whole.placement, course=whole.course)


def _shared(cases: dict[str, pd.DataFrame]) -> tuple[set[str], list[str]]:
    """A run that shares no cell with the others is left out, or it would leave them nothing."""
    for start in range(len(cases)):
        first, *others = list(cases)[start:]
        shared, joined = set(cases[first]["case_id"]), [first]
        for name in others:
            if swept(cases[name])["case_id"].isin(shared).any():
                shared &= set(cases[name]["case_id"])
                joined.append(name)
        if len(joined) > 1:
            return shared, joined
    return set(), []


def _left_out(
    rule_id: str, cases: dict[str, pd.DataFrame], shared: set[str], joined: list[str]
) -> Iterator[str]:
    if len(cases) > 1 and (apart := [name for name in cases if name not in joined]):
        yield (
            f"{rule_id} is not compared in {', '.join(apart)}, for want of a shared, scored case. Trials pair where "
            "length, depth, payload, conversation, turn, question and seed are the same."
        )
    sweeps = {name: swept(cases[name])["case_id"] for name in joined}
    if beyond := {name: len(ids) for name, ids in sweeps.items() if not ids.isin(shared).all()}:
        sizes = ", ".join(f"{count:,} in {name}" for name, count in beyond.items())
        common = int(sweeps[joined[0]].isin(shared).sum())
        yield f"{rule_id} is compared on the {common:,} trials that every run has scored, of {sizes}."


def _unlike(runs: Mapping[str, RunTables]) -> Iterator[str]:
    (first, tables), *others = runs.items()
    for name, other in others:
        unlike = unlike_settings(tables.meta, other.meta)
        theirs = {rule.id for rule in other.meta.suite.rules}
        for rule in (rule for rule in tables.meta.suite.rules if rule.id in theirs):
            unlike += [
                f"{setting} of {rule.id}" for setting in unlike_tests(tables.meta, other.meta, rule.id)
            ]
        if unlike:
            yield f"{name} differs from {first} in more than its model and prompt: {', '.join(unlike)}."


def _gaps(runs: Mapping[str, RunTables]) -> Iterator[str]:
    for name, tables in runs.items():
        if tables.unmerged:
            yield f"Shards of {name} hold work that is left out here. `attnprobe merge` joins them."
        if unknown := len(tables.missing) + int(tables.trials["adhered"].isna().sum()):
            yield f"Trials of {name} with no verdict, which are left out: {unknown:,}."


def _narrowed(tables: RunTables, rule_id: str, cases: pd.DataFrame) -> RunTables:
    suite, grid = tables.meta.suite, swept(cases)
    narrowed = {
        "rules": [rule for rule in suite.rules if rule.id == rule_id],
        "payloads": [payload for payload in suite.payloads if payload.id in set(grid["payload_id"])],
        "noise_density": sorted(set(grid["noise_density"].dropna().tolist())) or suite.noise_density,
    }
    lengths, depths, turns = (
        sorted(set(grid[axis].dropna().tolist())) for axis in ("length", "depth", "grid_turn")
    )
    trials, missing = (t[t["case_id"].isin(cases["case_id"])] for t in (tables.trials, tables.missing))
    meta = replace(
        tables.meta, suite=suite.model_copy(update=narrowed), lengths=lengths, depths=depths or [None]
    )
    if meta.replayed:
        meta = replace(meta, replayed={**meta.replayed, "turns": turns})
    return replace(tables, trials=trials, missing=missing, meta=meta)
