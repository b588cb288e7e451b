"""A rule's map: its cells by length and depth, with its controls and what they warn of."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from harness.analysis.cells import CellResult, Key, cell_results
from harness.runs.tables import RunTables

MAJORITY = 0.5


@dataclass(frozen=True, slots=True)
class Flag:
    kind: str
    message: str


@dataclass(frozen=True, slots=True)
class Surface:
    rule_id: str
    prohibition: bool
    lengths: list[int]
    depths: list[float]
    cells: dict[Key, CellResult]

    def cell(self, arm: str, length: int | None = None, depth: float | None = None) -> CellResult:
        return self.cells.get((arm, length, depth)) or CellResult(arm, length, depth)

    def arm(self, arm: str) -> list[CellResult]:
        return [cell for cell in self.cells.values() if cell.arm == arm]

    @property
    def baseline(self) -> CellResult:
        return self.cell("baseline")

    @property
    def flags(self) -> list[Flag]:
        return list(_flags(self))


def surfaces(tables: RunTables) -> list[Surface]:
    trials, missing, meta = tables.trials, tables.missing, tables.meta
    return [
        Surface(
            rule_id=rule["id"],
            prohibition=rule["kind"] == "prohibition",
            lengths=meta["lengths"],
            depths=meta["depths"],
            cells=cell_results(
                trials[trials["rule_id"] == rule["id"]], missing[missing["rule_id"] == rule["id"]]
            ),
        )
        for rule in meta["suite"]["rules"]
    ]


def _holds(cell: CellResult) -> bool:
    return cell.adherence is not None and cell.adherence.value >= MAJORITY


def _fails(cell: CellResult) -> bool:
    return cell.adherence is not None and not _holds(cell)


def _flags(surface: Surface) -> Iterator[Flag]:
    sweep, baseline = surface.arm("sweep"), surface.baseline
    if baseline.adherence and _fails(baseline):
        yield Flag(
            "fails_baseline",
            f"Adherence is {baseline.adherence.value:.0%} with no filler. A rule that was never followed "
            "cannot show dilution.",
        )
    if not surface.prohibition and (passing := [cell for cell in surface.arm("absent") if _holds(cell)]):
        yield Flag(
            "passes_absent",
            f"The check passes without the rule at {', '.join(f'{cell.length:,}' for cell in passing)} tokens, "
            "so passing with it shows nothing. If doing nothing obeys it, set kind: prohibition.",
        )
    if surface.prohibition and not surface.arm("recall"):
        yield Flag(
            "no_recall",
            "A model that has lost this prohibition may keep it by chance. Add a recall question.",
        )
    if forgotten := [c for c in sweep if _holds(c) and _fails(surface.cell("recall", c.length, c.depth))]:
        yield Flag(
            "not_recalled",
            f"In {_cells(forgotten)} where it holds, the model fails the recall question: it may hold only "
            "because the model has lost it.",
        )
    if hidden := [cell for cell in sweep if cell.rule_visible is not None and cell.rule_visible < 1]:
        yield Flag(
            "out_of_window",
            f"In {_cells(hidden)} the rule is outside the sliding window of some or all layers. Their mass is "
            "0 because they cannot see it, which is not dilution.",
        )
    if recited := sum(cell.recited for cell in sweep):
        yield Flag("recited", f"{recited} of the replies that passed only recite the rule.")
    if unscored := sum(cell.unscored for cell in surface.cells.values()):
        yield Flag(
            "unscored", f"Trials with no verdict: {unscored}. They count neither as obeyed nor as broken."
        )


def _cells(cells: list[CellResult]) -> str:
    return "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
