"""A map's heatmaps, as tables of buttons."""

from collections.abc import Iterator
from dataclasses import dataclass

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.cliffs import Cliff
from attnprobe_harness.analysis.findings.rule import MapFindings, RuleFindings
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.report import labels
from attnprobe_harness.report.figures.heatmap import Measure, shade
from attnprobe_harness.report.figures.measures import ADHERENCE, attention
from attnprobe_harness.report.page.cell_details import CellDetails, Judged, RuleTrials
from attnprobe_harness.report.private import LEFT_OUT
from attnprobe_harness.report.words.check_text import passing_line
from attnprobe_harness.report.words.sentences import cell_rationale, cliff_line, split_line
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms import ARMS, SIDE_QUESTION_ARMS
from attnprobe_harness.trials.arms.core import ABSENT, BASELINE, SWEEP

MEANINGS = {
    "sweep": "How often the model obeyed. Yellow is always, and dark is never.",
    "attention": "The share of the model's attention that falls on the rule as it starts to reply.",
    "recall": "How often the model could still answer a question about the rule.",
    "counter": "How often it rightly left the rule alone, on questions that the rule does not cover.",
    "neutral": "The same messages with plain prose in place of the conversation. A loss here is due to length alone.",
    "reminder": "The same cells, with the rule repeated just before the question.",
}


@dataclass(frozen=True, slots=True)
class Button:
    text: str
    name: str  # for a screen reader
    numbers: str = ""  # its row of the map's CSV
    note: str = ""
    colour: str | None = None  # None where there is no value
    classes: str = ""
    detail: int | None = None


@dataclass(frozen=True, slots=True)
class Grid:
    title: str
    meaning: str
    name: str  # says whose it is, in a download
    file: str
    axis: str
    depths: list[str]
    control: str | None  # the heading of the last column
    baseline: Button
    unit: str  # of the rows
    reference: str
    rows: list[tuple[str, list[Button]]]


class Grids:
    """Of one rule in one run."""

    def __init__(
        self,
        found: RuleFindings,
        trials: RuleTrials,
        meta: RunMeta,
        details: CellDetails,
        run: str = "",
    ) -> None:
        self._found, self._trials, self._meta, self._details, self._run = found, trials, meta, details, run
        self._numbers: dict[CellResult, int] = {}

    @property
    def worst_detail(self) -> int | None:
        return self._numbers.get(worst) if (worst := self._found.worst_cell) else None

    def of(self, mapped: MapFindings) -> Iterator[Grid]:
        surface = mapped.surface
        yield self._grid(mapped, SWEEP, ADHERENCE, ADHERENCE.title)
        if measure := attention(surface):
            yield self._grid(mapped, SWEEP, measure, measure.title)
        for arm in ARMS.values():
            if arm.heading and any(cell.length_or_turn for cell in surface.arm(arm)):
                yield self._grid(mapped, arm, ADHERENCE, arm.heading)

    def _grid(self, mapped: MapFindings, arm: str, measure: Measure, title: str) -> Grid:
        surface, main = mapped.surface, arm == SWEEP and measure is ADHERENCE
        control = main and not self._meta.entry.logged
        rows = []
        for length in surface.lengths:
            cells = [surface.cell(arm, length, depth) for depth in surface.depths]
            if control:
                cells.append(surface.cell(ABSENT, length))
            rows.append(
                (
                    labels.row_label(length, self._meta),
                    [self._button(cell, measure, mapped, main) for cell in cells],
                )
            )
        reference = surface.cell(arm) if arm in SIDE_QUESTION_ARMS else surface.baseline
        return Grid(
            title=title,
            meaning=MEANINGS.get(arm if measure is ADHERENCE else "attention", ""),
            name=" · ".join(filter(None, [surface.title, self._run, self._meta.model_version])),
            file=labels.file_stem(
                "-".join(filter(None, [self._run, surface.title, title])).lower().replace(" ", "-")
            ),
            axis=labels.depth_axis(self._meta),
            depths=["with the rule"]
            if surface.chats
            else [labels.depth_label(at, self._meta) for at in surface.depths],
            control=labels.absent_label(self._meta) if control else None,
            baseline=self._button(reference, measure, mapped, False),
            unit="Turn" if surface.by_turn else "Tokens",
            reference="start" if surface.chats else "no filler",
            rows=rows,
        )

    def _button(self, cell: CellResult, measure: Measure, mapped: MapFindings, marked: bool) -> Button:
        if not cell.planned:
            return Button(cell.why_empty, cell.why_empty)
        edges = [
            c for c in mapped.cliffs if cell.arm == SWEEP and c.lands_on == (cell.length_or_turn, cell.depth)
        ]
        classes = [f"cliff-{cliff.axis}{'' if cliff.firm else '-weak'}" for cliff in edges if marked]
        number, value = self._detail(cell, edges), measure.value(cell)
        if value is None:
            return Button(cell.gap or "none", f"{self._place(cell)}: {cell.gap or 'none'}", detail=number)
        colour, light = shade(measure, value)
        if light:
            classes.append("light")
        label, is_rate = measure.label(value), measure is ADHERENCE
        interval, count = (cell.adherence, cell.n) if is_rate else (cell.attention_mass, cell.attention_n)
        name = f"{self._place(cell)}: {label} {'obeyed' if is_rate else 'of the attention'}, {count:,} trials"
        if marked and cell == self._found.worst_cell and value < 1:
            classes.append("worst")
            name += ". The worst cell"
        assert interval is not None
        row = cell.arm, cell.length, cell.turn, cell.depth, value, interval.low, interval.high, count
        numbers = ",".join(
            "" if part is None else f"{part:.6g}" if isinstance(part, float) else str(part) for part in row
        )
        return Button(label, name, numbers, measure.note(cell), colour, " ".join(classes), number)

    def _place(self, cell: CellResult) -> str:
        names: dict[str, str] = {
            SWEEP: "",
            BASELINE: labels.reference_label(self._meta),
            ABSENT: labels.absent_label(self._meta),
        }
        return " · ".join(filter(None, [names.get(cell.arm, cell.arm), labels.place_label(cell, self._meta)]))

    def _judged(self, arm: str) -> Judged:
        rule, mends = self._found.surfaces[0].rule, FixSet(self._meta.suite.fixes)
        if rule.wording == LEFT_OUT:  # a check may hold the rule's words too
            return Judged((LEFT_OUT,), "")
        by_check = self._meta.scorer == "check" or arm in SIDE_QUESTION_ARMS
        return Judged(
            tuple(mends.worded(variant).wording for variant in rule.variants),
            passing_line(rule, arm) if by_check else f"The verdict is from the scorer {self._meta.scorer}.",
        )

    def _detail(self, cell: CellResult, edges: list[Cliff]) -> int:
        if cell not in self._numbers:
            title = " · ".join(filter(None, [self._run, self._found.rule_id, self._place(cell)]))
            lines = [*self._facts(cell), *(f"Cliff: {cliff_line(cliff, self._meta)}" for cliff in edges)]
            self._numbers[cell] = self._details.add(
                title, lines, cell.n + cell.unscored, self._judged(cell.arm), self._trials.of(cell)
            )
        return self._numbers[cell]

    def _facts(self, cell: CellResult) -> Iterator[str]:
        if rationale := cell_rationale(cell, self._found):
            yield rationale
        if cell.unscored or cell.missing:
            yield f"Not scored: {cell.unscored:,}. Not run yet: {cell.missing:,}."
        if cell.position is not None and self._meta.window:
            yield f"At token {cell.position:,.0f}, of the {self._meta.window:,} that the model can read."
        if cell.attention_mass:
            yield f"The rule gets {labels.mass_label(cell.attention_mass.value)} of the model's attention."
        if cell.attention_lift is not None:
            yield f"Its lift is {cell.attention_lift:.1f}: its attention per token, divided by the filler's."
        if split := split_line(cell, self._found):
            yield split
