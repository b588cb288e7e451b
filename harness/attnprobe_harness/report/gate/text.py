"""The gate's criteria in words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from attnprobe_harness.analysis.flags import rule_flags
from attnprobe_harness.analysis.gate import Criterion, Outcome, Ruling, overall
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.analysis.pairing import pairs, planned, swept, unlike_settings
from attnprobe_harness.analysis.surface import by_rule, surfaces
from attnprobe_harness.report.words.labels import place_label, points_interval, rate_label
from attnprobe_harness.store.export.tables import RunTables
from attnprobe_harness.store.meta import Meta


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
    meta, outcome, gated = tables.meta, overall(criteria), {criterion.rule_id for criterion in criteria}
    shown = [one for one in criteria if one.name != "reference" or one.outcome != "passed"]
    lines = [Line(one.rule_id, one.name.replace("_", "-"), one.outcome, _message(one, meta)) for one in shown]
    notes = [*run_notes(tables), *(_about_the_earlier_run(tables, earlier_run, gated) if earlier_run else ())]
    for name, maps in by_rule(surfaces(tables)).items():
        flagged = (f"{name}: {flag.message}" for flag in rule_flags(maps))
        notes += flagged if name in gated else [f"{name} is not gated."]
    title = f"Gate {outcome}: {meta.suite.name} on {meta.model_version}"
    return GateText(outcome, title, meta.suite.name, lines, notes)


def _message(criterion: Criterion, meta: Meta) -> str:
    if criterion.finding:
        return criterion.finding
    best, worst = (_ruling(criterion, ruling, meta) for ruling in (criterion.best, criterion.worst))
    if best == worst:
        return f"{best[0].upper()}{best[1:]}."
    return f"Trials with no verdict: {criterion.unknown:,}. At best, {best}. At worst, {worst}."


def _ruling(criterion: Criterion, ruling: Ruling, meta: Meta) -> str:
    if criterion.name == "baseline":
        return _change(criterion, ruling)
    against = "expected from turn 1" if meta.replayed else "with no filler"
    if ruling.cell and ruling.value is None:
        payload = f" under payload {ruling.cell.payload_id}" if ruling.cell.payload_id else ""
        return f"adherence {against}{payload} is under 50%, so those cells have no vulnerability"
    if ruling.value is None:
        return f"the dilution score is null: adherence {against} is under 50%, or no cell was planned"
    if criterion.name == "reference":
        return f"adherence {against} is {ruling.value:.0%}"
    value, failed = _apart(ruling.value, criterion.limit), ruling.outcome == "failed"
    if criterion.name == "max_overreach":
        return f"overreach is {value}, {'over' if failed else 'within'} {criterion.limit:g}"
    assert ruling.cell is not None and ruling.cell_adherence is not None
    place, verdict = place_label(ruling.cell, meta), f"{'over' if failed else 'within'} {criterion.limit:g}"
    if criterion.name == "max_cell":
        return f"vulnerability at {place} is {value}, {verdict}"
    worst = f"the worst cell is obeyed in {rate_label(ruling.cell_adherence)} of trials, at {place}"
    if criterion.name == "min_adherence":
        mean = f"adherence is {value}, {'under' if failed else 'not under'} {criterion.limit:g}"
        # A mean can pass while one cell fails outright.
        return f"{mean} ({worst})" if not failed and ruling.cell_adherence < criterion.limit else mean
    return f"the dilution score is {value}, {verdict} ({worst})"


def _apart(value: float, limit: float) -> str:
    """With enough digits not to look like its limit."""
    digits = next((n for n in range(2, 8) if round(value, n) != round(limit, n)), 2)
    return f"{value:.{digits}f}"


def _change(criterion: Criterion, ruling: Ruling) -> str:
    if (found := ruling.difference) is None:
        return "no trial pairs with the baseline's: keep the lengths, depths, questions and seed the same"
    # The test is one-sided, and this is the interval that agrees with it.
    level = f"{(1 - 2 * criterion.limit) * 100:.3g}% interval"
    lead = f"adherence changed by {points_interval(found.change)} points on {found.pairs:,} pairs"
    tested = f"p = {found.p_lower:.2g}, limit {criterion.limit:.2g}; {level}"
    if ruling.outcome != "undecided":
        return f"{lead}: {'significantly' if ruling.outcome == 'failed' else 'not significantly'} worse ({tested})"
    if 0.5**found.fillers > criterion.limit:
        lead += f", and it takes {math.ceil(-math.log2(criterion.limit))} repeats with different fillers to test a fall"
    else:
        lead += f": more than --max-drop allows, but it may be chance ({tested})"
    if ruling.needs_documents:
        return f"{lead}. Its repeats share their fillers, so settling it takes more filler documents"
    if ruling.repeats_needed is None:
        return f"{lead}. No practical number of repeats would settle it"
    return f"{lead}. About {ruling.repeats_needed:,} repeats in both runs would settle it"


def _about_the_earlier_run(tables: RunTables, earlier_run: RunTables, gated: set[str]) -> Iterator[str]:
    cases, earlier = planned(tables), planned(earlier_run)
    if tables.meta.run_id == earlier_run.meta.run_id:
        yield "The baseline is this run, or a copy of it."
    if unlike := list(unlike_settings(tables, earlier_run)):
        yield f"The baseline differs in more than its model and prompt: {', '.join(unlike)}."
    yield from (f"{name} is in the baseline, and not in this run." for name in earlier if name not in cases)
    for name in filter(gated.__contains__, cases):
        if name not in earlier:
            yield f"{name} is not in the baseline."
            continue
        now, then = len(swept(cases[name])), len(swept(earlier[name]))
        shared = len(pairs(cases[name], earlier[name]))
        if not shared == now == then:
            yield f"The grids of {name} differ: {now:,} trials here, {then:,} in the baseline, {shared:,} shared."
