"""Decides whether a run may pass: each rule's verdict, with the user's thresholds in place of the default bar."""

from collections.abc import Iterator, Mapping, Sequence

from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.analysis.verdicts.rule import rule_verdict
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.gate.baseline import MAX_DROP, EarlierRun, judge_fall
from attnprobe_harness.gate.criterion import Criterion, Outcome, Ruling, overall
from attnprobe_harness.gate.strict import against_the_verdict
from attnprobe_harness.gate.thresholds import against_limits
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.stats.differences import ALPHA
from attnprobe_harness.store.tables import RunTables

__all__ = ["Criterion", "Outcome", "Ruling", "gate", "judge_fall", "overall"]

IMPLIED_MAX_CELL = 0.5  # A dilution score is a mean, which can hide a cell that is lost.


def gate(
    tables: RunTables,
    limits: Mapping[str, float | None],
    earlier_run: RunTables | None = None,
    only: Sequence[str] = (),
    max_drop: float | None = None,
    strict: bool = True,
) -> list[Criterion]:
    rules = _gated_rules(tables, only)
    if max_drop is not None and earlier_run is None:
        raise InputError("--max-drop is a fall from an earlier run. Name that run with --baseline.")
    if limits.get("max_overreach") is not None and not any(rule.counter_questions for rule in rules):
        raise InputError(
            "--max-overreach limits how often a rule fires on its counter_questions, and no rule has any."
        )
    maps = by_rule(result_grids(tables))
    # The shards may hold other replies to the same cases, so neither a pass nor a failure here would stand.
    if unmerged := _unmerged(tables, earlier_run):
        return [Criterion.stating(rule.id, "shards", "undecided", unmerged) for rule in rules]
    drop = MAX_DROP if max_drop is None else max_drop
    earlier = earlier_run and EarlierRun(earlier_run, tables, ALPHA / len(rules), drop, strict)
    criteria: list[Criterion] = []
    for rule in rules:
        verdict, own = rule_verdict(maps[rule.id]), _thresholds(rule, limits)
        criteria += against_limits(maps[rule.id], verdict, own)
        criteria += earlier.against(rule, verdict) if earlier else ()
        accepted = earlier.accepted_kinds(rule.id, verdict) if earlier else None
        criteria += against_the_verdict(maps[rule.id], verdict, own, accepted, strict)
    if earlier_run and not only:
        criteria += _dropped_rules(tables, earlier_run)
    return criteria


def _gated_rules(tables: RunTables, only: Sequence[str]) -> list[Rule]:
    rules = {rule.id: rule for rule in tables.meta.suite.rules}
    for name in only:
        if name not in rules:
            raise InputError(f"This run has no rule {name!r}. {suggestion(name, rules)}")
    return [rule for name, rule in rules.items() if not only or name in only]


def _thresholds(rule: Rule, limits: Mapping[str, float | None]) -> dict[str, float]:
    """A rule's own thresholds outrank the command's."""
    own = {key: limit for key, limit in limits.items() if limit is not None}
    own |= rule.gate.as_data() if rule.gate else {}
    if not rule.counter_questions:
        own.pop("max_overreach", None)
    if "max_dilution" in own:
        own.setdefault("max_cell", IMPLIED_MAX_CELL)
    return own


def _unmerged(tables: RunTables, earlier_run: RunTables | None) -> str | None:
    for name, run in (("this run", tables), ("the baseline", earlier_run)):
        if run and run.unmerged:
            return f"Shards of {name} hold work that is not merged. Run `attnprobe merge` on it, then gate again."
    return None


def _dropped_rules(tables: RunTables, earlier_run: RunTables) -> Iterator[Criterion]:
    kept = {rule.id for rule in tables.meta.suite.rules}
    finding = "The baseline has this rule, and this run does not. Put it back, or name the rules to gate with --rule."
    for rule in earlier_run.meta.suite.rules:
        if rule.id not in kept:
            yield Criterion.stating(rule.id, "baseline", "undecided", finding)
