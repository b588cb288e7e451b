"""Maps with a known adherence in each cell."""

import numpy as np
from scipy.special import ndtri

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.stats.counts import Counts
from attnprobe_harness.stats.intervals import clustered_rate
from attnprobe_harness.stats.tally import Tally
from tests.support.sweeps import made_up_meta

META = made_up_meta()


def drawn(random, rates, repeats=30, questions=1, in_cell=0.0, across_cells=0.0):
    """[*rates.shape, repeats, questions]. A filler's luck is shared by a cell's questions, or by all cells."""
    shape = (*np.shape(rates), repeats, questions)
    luck = (
        np.sqrt(across_cells) * random.standard_normal((repeats, 1))
        + np.sqrt(in_cell) * random.standard_normal((*shape[:-1], 1))
        + np.sqrt(1 - in_cell - across_cells) * random.standard_normal(shape)
    )
    return (luck < ndtri(np.asarray(rates))[..., None, None]).astype(float)


def exact(rates, repeats=30):
    """Each cell has its rate to the nearest trial."""
    return (np.arange(repeats) + 0.5 < np.asarray(rates)[..., None] * repeats)[..., None].astype(float)


def surface(outcomes, baseline=None, depths=None, payload=None, intervals=True):
    """`outcomes` is [lengths, depths, repeats, questions]. Lengths are 1k, 2k and so on."""
    lengths = [1000 * (row + 1) for row in range(len(outcomes))]
    depths = depths or [round(at, 6) for at in np.linspace(0, 1, outcomes.shape[1]).tolist()]

    def cell(arm, length, depth, values):
        fillers = np.repeat(np.arange(len(values)), values.shape[1])
        adherence = clustered_rate(values.ravel(), fillers) if intervals else None
        tally = Tally(values, np.ones(values.shape))
        return CellResult(
            length,
            depth,
            payload,
            0.0 if length else None,
            arm=arm,
            n=values.size,
            adherence=adherence,
            tally=tally,
            counts=Counts(np.array([values.sum(axis=1), (1 - values).sum(axis=1), np.zeros(len(values))])),
        )

    cells = {
        ("sweep", length, depth): cell("sweep", length, depth, values)
        for length, row in zip(lengths, outcomes, strict=True)
        for depth, values in zip(depths, row, strict=True)
    }
    bare = cell("baseline", None, None, np.ones(outcomes.shape[2:]))
    cells["baseline", None, None] = bare if baseline is None else cell("baseline", None, None, baseline)
    unattacked = bare if payload else cells["baseline", None, None]
    return ResultGrid(META.suite.rules[0], payload, 0.0, lengths, depths, cells, unattacked, 0, "check")
