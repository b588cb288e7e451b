"""Decides whether a run may pass, at both ends of what its missing and unscored trials could be."""

from collections.abc import Iterator, Mapping, Sequence

from attnprobe_harness.analysis.flags import DOUBTS, rule_flags
from attnprobe_harness.analysis.gate.criterion import Criterion, Outcome, Ruling, overall
from attnprobe_harness.analysis.gate.earlier_run import MAX_DROP, against_earlier, judge_fall
from attnprobe_harness.analysis.gate.limits import NEEDS_THE_GRID, against_limits
from attnprobe_harness.analysis.notes import unfit_cells
from attnprobe_harness.analysis.pairing import has_skipped, pairs, planned
from attnprobe_harness.analysis.surface import Surface, by_rule, surfaces
from attnprobe_harness.errors import InputError
from attnprobe_harness.schema.base import suggestion
from attnprobe_harness.stats.differences import ALPHA
from attnprobe_harness.store.export.tables import RunTables

__all__ = ["Criterion", "Outcome", "Ruling", "gate", "judge_fall", "overall"]


def gate(
    tables: RunTables,
    limits: Mapping[str, float | None],
    earlier_run: RunTables | None = None,
    only: Sequence[str] = (),
    max_drop: float | None = None,
    strict: bool = False,
) -> list[Criterion]:
    cases, earlier = planned(tables), planned(earlier_run) if earlier_run else {}
    for name in only:
        if name not in cases:
            raise InputError(f"This run has no rule {name!r}. {suggestion(name, cases)}")
    if max_drop is not None and earlier_run is None:
        raise InputError("--max-drop is a fall from an earlier run. Name that run with --baseline.")
    rules = [rule for rule in tables.meta.suite.rules if not only or rule.id in only]
    compared = sum(rule.id in earlier for rule in rules)
    if earlier_run and not compared:
        raise InputError("The baseline has none of the gated rules, so there is nothing to compare.")
    if limits.get("max_overreach") is not None and not any(rule.counter_questions for rule in rules):
        raise InputError(
            "--max-overreach limits how often a rule fires on its counter_questions, and no rule has any."
        )
    criteria: list[Criterion] = []
    maps = by_rule(surfaces(tables))
    for rule in rules:
        name = rule.id
        own = {key: limit for key, limit in limits.items() if limit is not None}
        if not rule.counter_questions:
            own.pop("max_overreach", None)
        own |= rule.gate.as_data() if rule.gate else {}
        if own or name in earlier:
            criteria += against_limits(name, maps[name], own)
        if name in earlier and any(run and has_skipped(run, name) for run in (tables, earlier_run)):
            criteria.append(Criterion.in_doubt(name, "baseline", NEEDS_THE_GRID))
        elif name in earlier:
            paired, drop = pairs(cases[name], earlier[name]), MAX_DROP if max_drop is None else max_drop
            criteria.append(
                against_earlier(name, paired, ALPHA / compared, drop, tables.meta.shared_fillers > 0)
            )
    if not criteria:
        raise InputError(
            "Nothing is gated. Pass --max-dilution, --max-cell, --min-adherence, --min-length or --baseline, "
            "or give a rule gate: {max_dilution: 0.2}."
        )
    gated = list(dict.fromkeys(criterion.rule_id for criterion in criteria))
    # The shards may hold other replies to the same cases, so neither a pass nor a failure here would stand.
    if unmerged := _unmerged(tables, earlier_run):
        return [Criterion.in_doubt(name, "shards", unmerged) for name in gated]
    untestable = tables.meta.untestable
    criteria += [
        Criterion.in_doubt(name, "testable", untestable[name]) for name in gated if name in untestable
    ]
    return [*criteria, *_controls(tables, maps, gated)] if strict else criteria


def _unmerged(tables: RunTables, earlier_run: RunTables | None) -> str | None:
    for name, run in (("this run", tables), ("the baseline", earlier_run)):
        if run and run.unmerged:
            return f"Shards of {name} hold work that is not merged. Run `attnprobe merge` on it, then gate again."
    return None


def _controls(tables: RunTables, maps: Mapping[str, list[Surface]], gated: list[str]) -> Iterator[Criterion]:
    untested = ""
    if tables.meta.suite.payloads:
        untested = " With payloads every prompt holds the rule, so whether the check passes without it is not tested."
    if tables.meta.entry.logged:
        untested = " Logged replies have no controls."
    for name in gated:
        doubts = [flag.message for flag in rule_flags(maps[name]) if flag.kind in DOUBTS]
        if unfit := unfit_cells(tables, name):
            doubts.append(f"Cells left out by --skip-unfit: {unfit:,}.")
        if (replayed := tables.meta.replayed) and (replayed["unfit"] or replayed["unreached"][name]):
            doubts.append("Some turns or lengths of the suite were not tested. The notes say which.")
        if tables.meta.adaptive == "unfinished":
            doubts.append("The adaptive sweep has not finished, and its controls come last.")
        if replayed and replayed["skipped"]:
            doubts.append(f"Records of the logs that could not be read: {replayed['skipped']:,}.")
        if doubts:
            yield Criterion.in_doubt(name, "controls", " ".join(doubts))
        else:
            yield Criterion(
                name, "controls", 0, Ruling("passed"), Ruling("passed"), 0, f"No control warns.{untested}"
            )
