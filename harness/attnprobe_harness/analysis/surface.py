"""A map: one rule's cells by length and depth, for one payload and noise density, with their controls."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from attnprobe_harness.analysis.cells import CellResult, cell_results
from attnprobe_harness.spec.suite import Rule
from attnprobe_harness.store.export.tables import RunTables, by_filler
from attnprobe_harness.trials.arms import ARMS
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP


@dataclass(frozen=True, slots=True, eq=False)
class Surface:
    rule: Rule
    payload_id: str | None
    density: float
    lengths: list[int]
    depths: list[float | None]  # [None] where nothing moves
    cells: dict[tuple[str, int | None, float | None], CellResult]  # by arm, length and depth
    unattacked: CellResult  # no filler and no payload
    labels: int  # of the rule's trials, from a review
    scorer: str  # check, judge, self or inline
    shared_fillers: int = 0  # repeats that read the filler of an earlier one

    @property
    def rule_id(self) -> str:
        return self.rule.id

    @property
    def title(self) -> str:
        noise = f"noise {self.density * 100:.10g}%" if self.density else None
        payload = self.payload_id and f"payload {self.payload_id}"
        return ", ".join(filter(None, [self.rule_id, payload, noise]))

    def cell(self, arm: str, length: int | None = None, depth: float | None = None) -> CellResult:
        return self.cells.get((arm, length, depth)) or CellResult(length, depth, arm=arm)

    def arm(self, arm: str) -> list[CellResult]:
        return [cell for cell in self.cells.values() if cell.arm == arm]

    @property
    def baseline(self) -> CellResult:
        """The reference: no filler, and this surface's payload if it has one."""
        return self.cell(BASELINE)

    @property
    def unknown(self) -> int:
        """The trials with no verdict that its findings rest on."""
        return sum(cell.unscored + cell.missing for cell in (*self.arm(SWEEP), self.baseline))

    def counting_unknown_as(self, obeyed: bool) -> Self:
        """Those of the reference go the other way, or the two could cancel and hide a loss."""
        if not any(cell.gap for cell in self.cells.values()):
            return self
        cells = {key: c.counting_unknown_as(obeyed != (c.arm == BASELINE)) for key, c in self.cells.items()}
        return replace(self, cells=cells)


def surfaces(tables: RunTables) -> list[Surface]:
    meta, suite, found = tables.meta, tables.meta.suite, []
    payloads: list[str | None] = [payload.id for payload in suite.payloads]
    drawn = [by_filler(table, meta) for table in (tables.trials, tables.missing)]
    for rule in suite.rules:
        trials, missing = (table[table["rule_id"] == rule.id] for table in drawn)
        cells = cell_results(trials, missing)
        bare = [cell for cell in cells if cell.arm == BASELINE and cell.payload_id is None]
        for payload, density in product(payloads or [None], suite.noise_density):
            own = {
                (cell.arm, cell.length, cell.depth): cell
                for cell in cells
                if (cell.payload_id == payload or ARMS[cell.arm].placed == "at each length")
                and cell.noise_density in (None, density)
            }
            surface = Surface(
                rule=rule,
                payload_id=payload,
                density=density,
                lengths=meta.lengths,
                depths=meta.depths,
                cells=own,
                unattacked=bare[0] if bare else CellResult(arm=BASELINE),
                labels=int(trials["label_adhered"].count()),
                scorer="inline" if meta.scorer == "self" and suite.reports == "inline" else meta.scorer,
                shared_fillers=meta.shared_fillers,
            )
            found.append(surface)
    return found


def by_rule(maps: list[Surface]) -> dict[str, list[Surface]]:
    grouped: dict[str, list[Surface]] = {}
    for surface in maps:
        grouped.setdefault(surface.rule_id, []).append(surface)
    return grouped
