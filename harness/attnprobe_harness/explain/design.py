"""Plans the interventions on one rule. The same run and settings give the same plan, in every shard."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain

import pandas as pd

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain import cause, choice
from attnprobe_harness.explain.head_grid import HeadGrid
from attnprobe_harness.explain.heads import mass_by_layer, rule_heads
from attnprobe_harness.explain.planned import (
    Pair,
    PlannedTrial,
    counterpart,
    counterparts,
    other_heads,
    usable_rows,
)
from attnprobe_harness.explain.settings import Heads, Settings
from attnprobe_harness.runs.model_compatibility import describe_rerun
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import Row
from attnprobe_harness.store.meta import ExplainMeta, RunMeta
from attnprobe_harness.store.probes import attention_reader, followable
from attnprobe_harness.store.tables import sweep_stamp
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import Cell


class Designer:
    def __init__(
        self, run: RunFolder, meta: RunMeta, target: Target, settings: Settings, immovable: str | None
    ) -> None:
        """`immovable` says why the model's keys cannot be moved."""
        self._run, self._target, self._settings, self._immovable = run, target, settings, immovable
        self._rerun = describe_rerun(meta, target)
        self._usable, self._tensors = followable(run), attention_reader(run)
        # A served run's attention is that of whatever probed it.
        self._same_heads = meta.weights or (meta.probe and meta.probe["model_version"] == target.version)

    def design(self, rule: Rule, trials: pd.DataFrame) -> tuple[ExplainMeta, list[PlannedTrial]]:
        """`trials` are the rule's. Returns what was chosen, as the run stores it, and the trials to run."""
        cells = choice.choose_cells(trials, self._settings.cells)
        measured = trials if self._same_heads else trials.assign(attention_mass=None)
        heads = rule_heads(measured, self._tensors, self._wanted_heads(measured))
        top = tuple((layer, head) for layer, head in heads.get("top", ()))
        shape = HeadGrid.of(measured, self._tensors).shape if top else ()
        planned = [
            one
            for pair, dosed in self._pairs(rule, trials, cells)
            for one in chain(
                _on_attention(pair, top, shape), self._on_the_cause(pair), self._doses(pair) if dosed else ()
            )
        ]
        control = choice.holding_cell(trials) if cells else None
        for pair, _ in self._pairs(rule, trials, [control] if control else []):
            if pair.spans.get("thinned"):
                planned += [pair.unbiased(cause.CONTROL), _thinned(pair, cause.THINNED_CONTROL)]
        design = ExplainMeta(
            **self._rerun,
            sweep=sweep_stamp(trials),
            expect=rule.expect,
            trials=len(planned),
            cells=[asdict(cell) for cell in cells],
            heads=heads,
            mass_by_layer=mass_by_layer(trials, self._tensors),
            immovable=self._immovable,
            control=asdict(control) if control else None,
        )
        return design, planned

    def _wanted_heads(self, trials: pd.DataFrame) -> int | Heads | None:
        if not isinstance(wanted := self._settings.heads, tuple):
            return wanted
        grid = HeadGrid.of(trials, self._tensors)
        if 2 * len(wanted) > math.prod(grid.shape):
            raise InputError(
                "Name at most half of the heads, so that as many others are left to compare them with."
            )
        return grid.indices(wanted)

    def _pairs(
        self, rule: Rule, trials: pd.DataFrame, cells: list[choice.Fall]
    ) -> Iterator[tuple[Pair, bool]]:
        """In the sweep's order. One trial of each context gets the doses, and the questions take turns."""
        rows = usable_rows(trials[~choice.chooses(trials)], self._usable)
        baselines, chosen = counterparts(rows), {cell.key: cell for cell in cells}
        contexts: dict[tuple[int, choice.Fall], list[tuple[Row, Row]]] = {}
        for row in rows:
            cell = chosen.get(Cell.of(row).key) if row["arm"] == SWEEP else None
            if cell and (reference := baselines.get(counterpart(row, cell.reference_payload))):
                contexts.setdefault((row["repeat"], cell), []).append((row, reference))
        for (repeat, cell), pairs in contexts.items():
            turn = (repeat - repeat // choice.CHOOSING_STRIDE + cells.index(cell)) % len(pairs)
            dosed = sorted(pairs, key=lambda pair: pair[0]["sample"])[turn]
            yield from ((Pair(self._run, self._target, rule, *pair), pair is dosed) for pair in pairs)

    def _on_the_cause(self, pair: Pair) -> Iterator[PlannedTrial]:
        if pair.spans.get("thinned"):
            yield _thinned(pair, cause.THINNED)
        if not self._immovable and "placebo" in pair.spans:
            yield pair.trial(cause.NEAR, pair.source, rows=pair.rows, moved=pair.near())
            yield pair.trial(cause.NEAR_PLACEBO, pair.source, rows=pair.rows, moved=pair.near("placebo"))
            yield _thinned(pair, cause.TOGETHER, moved=pair.near())

    def _doses(self, pair: Pair) -> Iterator[PlannedTrial]:
        for name, span in (("dose", "rule"), ("placebo_dose", "placebo")):
            if span in pair.spans:
                for dose in self._settings.doses:
                    yield pair.trial(name, pair.source, span=span, rows=pair.rows, bias=dose)


def _on_attention(pair: Pair, top: Heads, shape: tuple[int, ...]) -> Iterator[PlannedTrial]:
    source, reference = pair.source, pair.reference
    yield (unfilled := pair.unfilled())
    yield (unbiased := pair.unbiased())
    yield pair.trial("restore", source, unfilled)
    yield pair.trial("starve", reference, unbiased)
    yield pair.trial("knock_out", reference, hidden=True)
    if "filler" in pair.spans:
        yield pair.trial("mask_filler", source, span="filler", hidden=True)
    if "payload" in pair.spans:
        yield pair.trial("starve_payload", source, span="payload", rows=pair.rows, bias=-math.inf)
    if top:
        yield pair.trial("top_heads", source, unfilled, top)
        yield pair.trial("random_heads", source, unfilled, other_heads(shape, top, source))
    if "placebo" in pair.spans:
        yield pair.trial("placebo", source, unfilled, span="placebo")


def _thinned(pair: Pair, name: str, moved: tuple[str, int] | None = None) -> PlannedTrial:
    return pair.trial(name, pair.source, span="thinned", rows=pair.rows, bias=-math.inf, moved=moved)
