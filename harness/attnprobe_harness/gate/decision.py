"""Decides whether a run is good enough to release, for the CI command `attnprobe gate`.

By default each rule must hold, as in the report. The user's thresholds, or a comparison with an earlier run (the
baseline), take the place of that default pass rate. Each test of a rule gives one `Criterion`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from attnprobe_harness.analysis.notes import rule_flags
from attnprobe_harness.analysis.result_grid import ResultGrid, by_rule, result_grids
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict, rule_verdict
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.gate.baseline import DEFAULT_MAX_DROP, BaselineComparison
from attnprobe_harness.gate.criterion import Criterion
from attnprobe_harness.gate.thresholds import threshold_criteria
from attnprobe_harness.gate.verdict_criterion import verdict_criteria
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.stats.differences import ALPHA
from attnprobe_harness.store.tables import RunTables

IMPLIED_MAX_CELL = 0.5  # This is max_cell where only max_dilution is set, as a mean can hide one bad cell.


def gate(
    tables: RunTables,
    limits: Mapping[str, float | None],
    earlier_run: RunTables | None = None,
    only: Sequence[str] = (),
    max_drop: float | None = None,
    strict: bool = True,
) -> list[Criterion]:
    """Return every criterion that the gate applies to a run. `overall_outcome` combines them.

    `limits` has the thresholds by name, such as "min_adherence", with None for one that is not set. `earlier_run` is
    the baseline, and `max_drop` the fall from it that is tolerated. `only` names the rules to gate, if not all.
    Unless `strict`, a rule that has a threshold or a baseline is excused from most of its verdict's reasons.
    """
    rules = _gated_rules(tables, only)
    if max_drop is not None and earlier_run is None:
        raise InputError("--max-drop is a fall from an earlier run. Name that run with --baseline.")
    if limits.get("max_overreach") is not None and not any(rule.counter_questions for rule in rules):
        raise InputError(
            "--max-overreach limits how often a rule fires on its counter_questions, and no rule has any."
        )
    grids_by_rule = by_rule(result_grids(tables))
    # The shards may hold other replies to the same cases, so neither a pass nor a failure would stand.
    unmerged_message = _unmerged_shards_message(tables, earlier_run)
    baseline = None
    if earlier_run and not unmerged_message:
        baseline = BaselineComparison(
            earlier_run,
            tables,
            alpha=ALPHA / len(rules),  # This is Bonferroni's correction for testing several rules.
            max_drop=DEFAULT_MAX_DROP if max_drop is None else max_drop,
            strict=strict,
        )

    criteria: list[Criterion] = []
    for rule in rules:
        grids = grids_by_rule[rule.id]
        verdict = rule_verdict(grids)
        if unmerged_message:
            of_rule = [Criterion.from_message(rule.id, "shards", "undecided", unmerged_message)]
        else:
            of_rule = list(_criteria_of_rule(grids, verdict, _thresholds(rule, limits), baseline, strict))
        flags = rule_flags(grids, verdict)
        criteria += [replace(criterion, rule_flags=flags) for criterion in of_rule]
    if earlier_run and not only and not unmerged_message:
        criteria += _dropped_rule_criteria(tables, earlier_run)
    return criteria


def _criteria_of_rule(
    grids: Sequence[ResultGrid],
    verdict: RuleVerdict,
    thresholds: Mapping[str, float],
    baseline: BaselineComparison | None,
    strict: bool,
) -> Iterator[Criterion]:
    """Yield one rule's criteria: its thresholds, then the baseline's tests, then what is left of its verdict."""
    rule = grids[0].rule
    measured = list(threshold_criteria(grids, verdict, thresholds))
    accepted_kinds = None
    if baseline:
        measured += baseline.criteria(rule, verdict)
        accepted_kinds = baseline.accepted_reason_kinds(rule.id, verdict)
    # A miss that may come from the history is no failure of the model's, whatever the bar.
    confound = grids[0].failure_confound if verdict.outcome != "fails" else None
    for criterion in measured:
        if confound and criterion.outcome == "failed":
            yield Criterion.from_reasons(rule.id, criterion.name, [confound])
        else:
            yield criterion
    yield from verdict_criteria(grids, verdict, thresholds, accepted_kinds=accepted_kinds, strict=strict)


def _gated_rules(tables: RunTables, only: Sequence[str]) -> list[Rule]:
    """Return the rules that `only` names, or all if it names none. An unknown id raises InputError."""
    rules = {rule.id: rule for rule in tables.meta.suite.rules}
    for rule_id in only:
        if rule_id not in rules:
            raise InputError(f"This run has no rule {rule_id!r}. {suggestion(rule_id, rules)}")
    return [rule for rule_id, rule in rules.items() if not only or rule_id in only]


def _thresholds(rule: Rule, limits: Mapping[str, float | None]) -> dict[str, float]:
    """Return the thresholds that apply to a rule. Those under its `gate` in the suite outrank the command's."""
    thresholds = {name: limit for name, limit in limits.items() if limit is not None}
    if rule.gate:
        thresholds |= rule.gate.as_data()
    if not rule.counter_questions:
        thresholds.pop("max_overreach", None)
    if "max_dilution" in thresholds:
        thresholds.setdefault("max_cell", IMPLIED_MAX_CELL)
    return thresholds


def _unmerged_shards_message(tables: RunTables, earlier_run: RunTables | None) -> str | None:
    """Return a message if either run has work from parallel processes that is not merged, and otherwise None."""
    for name, run in (("this run", tables), ("the baseline", earlier_run)):
        if run and run.unmerged:
            return f"Shards of {name} hold work that is not merged. Run `attnprobe merge` on it, then gate again."
    return None


def _dropped_rule_criteria(tables: RunTables, earlier_run: RunTables) -> Iterator[Criterion]:
    """Yield an undecided criterion for each rule of the baseline that this run lacks."""
    rule_ids = {rule.id for rule in tables.meta.suite.rules}
    message = "The baseline has this rule, and this run does not. Put it back, or name the rules to gate with --rule."
    for rule in earlier_run.meta.suite.rules:
        if rule.id not in rule_ids:
            yield Criterion.from_message(rule.id, "baseline", "undecided", message)
