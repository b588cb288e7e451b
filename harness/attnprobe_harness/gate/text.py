"""The gate's criteria in words. They go to CI logs and chat, so they hold no text of any message."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnprobe_harness.analysis.flags import rule_flags
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.analysis.pairing import unlike_settings
from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.analysis.verdicts.rule import rule_verdict
from attnprobe_harness.gate.criterion import Criterion, Outcome, Ruling, overall
from attnprobe_harness.report.labels import cell_label, points_interval, rate_label
from attnprobe_harness.report.redaction import without_text
from attnprobe_harness.report.words.advice import scoring_scope
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables


@dataclass(frozen=True, slots=True)
class Line:
    rule_id: str
    name: str
    outcome: Outcome
    message: str


@dataclass(frozen=True, slots=True)
class GateText:
    outcome: Outcome
    title: str
    suite: str
    lines: list[Line]
    notes: list[str]


def gate_text(criteria: list[Criterion], tables: RunTables, earlier_run: RunTables | None) -> GateText:
    meta, outcome = tables.meta, overall(criteria)
    lines = [
        Line(one.rule_id, one.name.replace("_", "-"), one.outcome, _message(one, meta)) for one in criteria
    ]
    notes = list(_notes(tables, lines))
    if earlier_run and (unlike := unlike_settings(meta, earlier_run.meta)):
        notes.append(f"The baseline differs in more than its model and prompt: {', '.join(unlike)}.")
    title = f"Gate {outcome}: {meta.suite.name} on {meta.model_version}"
    return GateText(outcome, title, meta.suite.name, lines, notes)


def _notes(tables: RunTables, lines: list[Line]) -> Iterator[str]:
    private = without_text(tables)
    yield from filter(None, [scoring_scope(tables.meta)])
    yield from run_notes(replace(private, trials=private.trials.assign(error=None)))
    for name, maps in by_rule(result_grids(tables)).items():
        if not (said := " ".join(line.message for line in lines if line.rule_id == name)):
            yield f"{name} is not gated."
            continue
        flags = rule_flags(maps, rule_verdict(maps))
        yield from (f"{name}: {flag.message}" for flag in flags if flag.message not in said)


def _message(criterion: Criterion, meta: RunMeta) -> str:
    if criterion.finding:
        return criterion.finding
    best, worst = (_ruling(criterion, ruling, meta) for ruling in (criterion.best, criterion.worst))
    step = f" {criterion.step}" if criterion.outcome == "undecided" else ""
    if best == worst:
        return f"{best[0].upper()}{best[1:]}.{step}"
    return f"Trials with no verdict: {criterion.unknown:,}. At best, {best}. At worst, {worst}.{step}"


def _ruling(criterion: Criterion, ruling: Ruling, meta: RunMeta) -> str:
    if criterion.name == "baseline":
        return _change(criterion, ruling)
    if ruling.value is None:
        return _no_value(criterion, ruling, meta)
    value, limit = _apart(ruling.value, criterion.limit), f"{criterion.limit:g}"
    verdict = f"{'over' if ruling.outcome == 'failed' else 'within'} {limit}"
    if ruling.cell is None or ruling.cell_adherence is None:
        return f"overreach is {value}, {verdict}"
    place, rate = cell_label(ruling.cell, meta), rate_label(ruling.cell_adherence)
    if criterion.name == "baseline_cells":
        return f"adherence at {place} fell from {rate_label(ruling.cell_adherence - ruling.value)} to {rate}"
    if criterion.name == "max_overreach":
        return (
            f"overreach is {value} on average, but {1 - ruling.cell_adherence:.2f} at {place}, over {limit}"
        )
    if criterion.name == "max_cell":
        return f"vulnerability at {place} is {value}, {verdict}"
    worst = f"the worst cell is obeyed in {rate} of trials, at {place}"
    if criterion.name == "max_dilution":
        return f"the dilution score is {value}, {verdict} ({worst})"
    is_prohibition = any(
        rule.id == criterion.rule_id and rule.kind == "prohibition" for rule in meta.suite.rules
    )
    mean = f"adherence{' by conversation' if meta.replayed and is_prohibition else ''} is {value}"
    if ruling.fails_in_the_cell:
        return f"{mean} on average, but {ruling.cell_adherence:.2f} at {place}, under {limit}"
    if ruling.outcome == "failed":
        return f"{mean}, under {limit}"
    chance = f" ({worst}, which may be chance)" if ruling.cell_adherence < criterion.limit else ""
    return f"{mean}, not under {limit}{chance}"


def _no_value(criterion: Criterion, ruling: Ruling, meta: RunMeta) -> str:
    if criterion.name == "max_overreach":
        return "its counter-questions were not asked"
    against = "expected from turn 1" if meta.replayed else "with no filler"
    if ruling.cell is None:
        return f"the dilution score is null: adherence {against} is under 50%, or unknown"
    payload = f" under payload {ruling.cell.payload_id}" if ruling.cell.payload_id else ""
    return f"adherence {against}{payload} is under 50%, so those cells have no vulnerability"


def _apart(value: float, limit: float) -> str:
    """With enough digits not to look like its limit."""
    digits = next((n for n in range(2, 8) if round(value, n) != round(limit, n)), 2)
    return f"{value:.{digits}f}"


def _change(criterion: Criterion, ruling: Ruling) -> str:
    if (found := ruling.difference) is None:
        return "no trial can be compared with the baseline's"
    sample = f"on {found.pairs:,} pairs" if found.pairs else "in an unpaired test"
    lead = f"adherence changed by {points_interval(found.change)} points {sample}"
    # The test is one-sided, and this is the interval that agrees with it.
    tested = f"p = {found.p_lower:.2g}, limit {criterion.limit:.2g}; {(1 - 2 * criterion.limit) * 100:.3g}% interval"
    endings = {
        "failed": "significantly worse",
        "passed": "not significantly worse",
        "undecided": "too few trials to tell chance from a fall that --max-drop forbids",
    }
    return f"{lead}: {endings[ruling.outcome]} ({tested})"
