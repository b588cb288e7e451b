"""Sets several runs side by side: each rule's findings in each run, and its change from the earlier runs.

A case is one planned trial. Where the runs' cases pair up, only those that every run has scored are compared.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.coverage import untested_sentence
from attnprobe_harness.analysis.findings.rule import RuleFindings, rule_findings
from attnprobe_harness.analysis.pairing import (
    AdherenceChange,
    differing_generation_settings,
    differing_test_settings,
    has_skipped_trials,
    planned_cases,
    sweep_cases,
)
from attnprobe_harness.analysis.result_grid import ResultGrid, by_rule, result_grids
from attnprobe_harness.analysis.unscored import unscored_trials
from attnprobe_harness.stats.differences import Difference
from attnprobe_harness.store.tables import RunTables


@dataclass(frozen=True, slots=True, eq=False)
class ComparedRun:
    """One rule's results in one of the runs."""

    name: str
    tables: RunTables  # They hold only this rule's compared cases.
    findings: RuleFindings
    difference: Difference | None  # This is the change from the first run.
    difference_from_previous: Difference | None  # This is the change from the run just before this one.

    @property
    def timestamp(self) -> str | None:
        """Return the time of the run's last reply."""
        return self.tables.trials["timestamp"].max() if len(self.tables.trials) else None

    @property
    def prompt_version(self) -> str | None:
        return next(iter(self.tables.trials["prompt_version"]), None)


@dataclass(frozen=True, slots=True)
class RunComparison:
    """The runs' results for each rule id, in the order given, with notes on what could not be compared."""

    rules: dict[str, list[ComparedRun]]
    notes: list[str]


@dataclass(frozen=True, slots=True, eq=False)
class _RuleInRun:
    """The data that one run has on one rule."""

    run_name: str
    tables: RunTables
    cases: pd.DataFrame  # This is the rule's table from `planned_cases`.
    grids: list[ResultGrid]


def build_run_comparison(runs: Mapping[str, RunTables], min_drop: float) -> RunComparison:
    """Compare each rule across the named runs that have it. `min_drop` is the smallest change that is a cliff."""
    runs_by_rule: dict[str, list[_RuleInRun]] = {}
    for name, tables in runs.items():
        cases = planned_cases(tables)
        for rule_id, grids in by_rule(result_grids(tables)).items():
            runs_by_rule.setdefault(rule_id, []).append(_RuleInRun(name, tables, cases[rule_id], grids))

    rules = {}
    notes = [*_notes_on_settings(runs), *_notes_on_missing_data(runs)]
    notes += [
        f"{name}: {untested_sentence(prompt)}"
        for name, run in runs.items()
        if (prompt := run.quoted_prompt())
    ]
    for rule_id, rule_runs in runs_by_rule.items():
        if adaptive := [name for name, tables in runs.items() if has_skipped_trials(tables, rule_id)]:
            notes.append(
                f"{rule_id} is not compared: {adaptive[0]} is an adaptive sweep. A plain run fills in its grid."
            )
            continue
        names_with_rule = {run.run_name for run in rule_runs}
        if names_without_rule := [name for name in runs if name not in names_with_rule]:
            notes.append(f"{rule_id} is not in {', '.join(names_without_rule)}.")
        compared_runs, rule_notes = _compare_rule(rule_runs, min_drop)
        notes += rule_notes
        if compared_runs:
            rules[rule_id] = compared_runs
    return RunComparison(rules, notes)


def _compare_rule(runs: list[_RuleInRun], min_drop: float) -> tuple[list[ComparedRun], list[str]]:
    """Return one rule's result in each run, and notes on omissions. With under two comparable runs there is none."""
    rule = runs[0].grids[0].rule
    in_conversations = all(run.tables.meta.replayed for run in runs)

    def change(run: _RuleInRun, earlier: _RuleInRun) -> AdherenceChange:
        return AdherenceChange(rule, run.cases, earlier.cases, in_conversations)

    notes = []
    is_paired = all(change(run, runs[0]).is_paired for run in runs)
    if is_paired:
        shared_ids, sharing_runs = _shared_scored_cases(runs)
        notes = list(_notes_on_unshared_cases(rule.id, runs, sharing_runs, shared_ids))
        runs = [replace(run, cases=run.cases[run.cases["case_id"].isin(shared_ids)]) for run in sharing_runs]
    if len(runs) < 2:
        return [], notes

    compared_runs = []
    for index, run in enumerate(runs):
        tables = _restricted_tables(run.tables, rule.id, run.cases)
        findings = rule_findings(run.grids, tables.meta.suite.moves, min_drop)
        compared_runs.append(
            ComparedRun(
                name=run.run_name,
                tables=tables,
                findings=_rescored_on_shared_cases(findings, tables, min_drop) if is_paired else findings,
                difference=change(run, runs[0]).difference() if index else None,
                difference_from_previous=change(run, runs[index - 1]).difference() if index else None,
            )
        )
    return compared_runs, notes


def _rescored_on_shared_cases(whole_run: RuleFindings, shared: RunTables, min_drop: float) -> RuleFindings:
    """Return findings with the scores of the shared cases, and the verdict that the run's own report gives."""
    findings = rule_findings(result_grids(shared), shared.meta.suite.moves, min_drop)
    return replace(
        findings, verdict=whole_run.verdict, placement=whole_run.placement, turn_curve=whole_run.turn_curve
    )


def _shared_scored_cases(runs: list[_RuleInRun]) -> tuple[set[str], list[_RuleInRun]]:
    """Return the ids of the cases that the runs have all scored, and the runs that share them.

    Only scored cases count, or a run that errs on its hardest cells would look the better for it. A run that shares
    no case of the sweep is dropped, or it would leave the others nothing.
    """
    scored = {run: run.cases.dropna(subset="adhered") for run in runs}
    for start, first in enumerate(runs):
        shared_ids = set(scored[first]["case_id"])
        sharing_runs = [first]
        for run in runs[start + 1 :]:
            if sweep_cases(scored[run])["case_id"].isin(shared_ids).any():
                shared_ids &= set(scored[run]["case_id"])
                sharing_runs.append(run)
        if len(sharing_runs) > 1:
            return shared_ids, sharing_runs
    return set(), []


def _notes_on_unshared_cases(
    rule_id: str, runs: list[_RuleInRun], sharing_runs: list[_RuleInRun], shared_ids: set[str]
) -> Iterator[str]:
    """Yield notes on the runs and the trials that a paired comparison leaves out."""
    dropped = [run.run_name for run in runs if run not in sharing_runs]
    if dropped and len(runs) > 1:
        yield (
            f"{rule_id} is not compared in {', '.join(dropped)}, for want of a shared, scored case. Trials pair where "
            "length, depth, payload, conversation, turn, question and seed are the same."
        )
    case_ids = {run.run_name: sweep_cases(run.cases)["case_id"] for run in sharing_runs}
    larger_runs = [
        f"{len(ids):,} in {name}" for name, ids in case_ids.items() if not ids.isin(shared_ids).all()
    ]
    if larger_runs:
        shared = int(case_ids[sharing_runs[0].run_name].isin(shared_ids).sum())
        yield f"{rule_id} is compared on the {shared:,} trials that every run has scored, of {', '.join(larger_runs)}."


def _notes_on_settings(runs: Mapping[str, RunTables]) -> Iterator[str]:
    """Yield a note for each run that differs from the first in more than its model and prompt."""
    (first_name, first), *others = runs.items()
    for name, other in others:
        differing = differing_generation_settings(first.meta, other.meta)
        other_rule_ids = {rule.id for rule in other.meta.suite.rules}
        for rule in first.meta.suite.rules:
            if rule.id in other_rule_ids:
                settings = differing_test_settings(first.meta, other.meta, rule.id)
                differing += [f"{setting} of {rule.id}" for setting in settings]
        if differing:
            yield f"{name} differs from {first_name} in more than its model and prompt: {', '.join(differing)}."


def _notes_on_missing_data(runs: Mapping[str, RunTables]) -> Iterator[str]:
    """Yield notes on each run's unmerged shards and its trials with no verdict."""
    for name, tables in runs.items():
        if tables.unmerged:
            yield f"Shards of {name} hold work that is left out here. `attnprobe merge` joins them."
        if unknown := len(tables.missing) + len(unscored_trials(tables.trials)):
            yield f"Trials of {name} with no verdict, which are left out: {unknown:,}."


def _restricted_tables(tables: RunTables, rule_id: str, cases: pd.DataFrame) -> RunTables:
    """Return the run as if its suite had held only this rule and these cases."""
    sweep = sweep_cases(cases)

    def axis_values(column: str) -> list[Any]:
        return sorted(set(sweep[column].dropna().tolist()))

    suite = tables.meta.suite
    suite = suite.model_copy(
        update={
            "rules": [rule for rule in suite.rules if rule.id == rule_id],
            "payloads": [payload for payload in suite.payloads if payload.id in set(sweep["payload_id"])],
            "noise_density": axis_values("noise_density") or suite.noise_density,
        }
    )
    meta = replace(
        tables.meta, suite=suite, lengths=axis_values("length"), depths=axis_values("depth") or [None]
    )
    if meta.replayed:
        meta = replace(meta, replayed={**meta.replayed, "turns": axis_values("grid_turn")})
    return replace(
        tables,
        trials=tables.trials[tables.trials["case_id"].isin(cases["case_id"])],
        missing=tables.missing[tables.missing["case_id"].isin(cases["case_id"])],
        meta=meta,
    )
