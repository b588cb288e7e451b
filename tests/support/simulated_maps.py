"""Result grids with a known adherence in each cell, built without running a sweep."""

import numpy as np
from scipy.special import ndtri

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.rule import rule_findings
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.stats.counts import AdherenceTally, VerdictCounts
from attnprobe_harness.stats.intervals import clustered_rate
from tests.support.sweeps import made_up_meta

META = made_up_meta()


def drawn(random, rates, repeats=30, questions=1, in_cell=0.0, across_cells=0.0):
    """Return random 0/1 outcomes at these rates, as [*rates.shape, repeats, questions].

    `in_cell` is the share of latent variance that a filler's questions share in one cell, and `across_cells` the
    share that it has in common over all cells.
    """
    shape = (*np.shape(rates), repeats, questions)
    latent = (
        np.sqrt(across_cells) * random.standard_normal((repeats, 1))
        + np.sqrt(in_cell) * random.standard_normal((*shape[:-1], 1))
        + np.sqrt(1 - in_cell - across_cells) * random.standard_normal(shape)
    )
    return (latent < ndtri(np.asarray(rates))[..., None, None]).astype(float)


def exact(rates, repeats=30):
    """Return 0/1 outcomes for one question, in which each cell has its rate to the nearest trial."""
    return (np.arange(repeats) + 0.5 < np.asarray(rates)[..., None] * repeats)[..., None].astype(float)


def simulated_grid(outcomes, baseline=None, depths=None, payload=None, intervals=True):
    """Return a grid of `outcomes`, which are [lengths, depths, repeats, questions]. Lengths are 1k, 2k and so on."""
    lengths = [1000 * (row + 1) for row in range(len(outcomes))]
    depths = depths or [round(depth, 6) for depth in np.linspace(0, 1, outcomes.shape[1]).tolist()]

    def cell(arm, length, depth, values):
        fillers = np.repeat(np.arange(len(values)), values.shape[1])
        adherence = clustered_rate(values.ravel(), fillers) if intervals else None
        tally = AdherenceTally(values, np.ones(values.shape))
        return CellResult(
            length,
            depth,
            payload,
            0.0 if length else None,
            arm=arm,
            n=values.size,
            adherence=adherence,
            tally=tally,
            counts=VerdictCounts(
                np.array([values.sum(axis=1), (1 - values).sum(axis=1), np.zeros(len(values))])
            ),
        )

    cells = {
        ("sweep", length, depth): cell("sweep", length, depth, values)
        for length, row in zip(lengths, outcomes, strict=True)
        for depth, values in zip(depths, row, strict=True)
    }
    perfect_baseline = cell("baseline", None, None, np.ones(outcomes.shape[2:]))
    cells["baseline", None, None] = (
        perfect_baseline if baseline is None else cell("baseline", None, None, baseline)
    )
    unattacked = perfect_baseline if payload else cells["baseline", None, None]
    return ResultGrid(
        rule=META.suite.rules[0],
        payload_id=payload,
        density=0.0,
        lengths=lengths,
        depths=depths,
        cells=cells,
        short_prompt=unattacked,
        labels=0,
        scorer="check",
    )


def findings_at(rates, repeats=30, baseline=1.0, moves="rule", **grid_settings):
    """Return the findings of one grid whose cells have exactly these rates, as [lengths, depths]."""
    return rule_findings(
        [simulated_grid(exact(rates, repeats), exact(baseline, repeats), **grid_settings)], moves
    )
