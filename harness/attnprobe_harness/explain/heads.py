"""Reads one rule's attention by layer and head: which heads go with obeying it, and where its mass lies."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logit, stdtrit

from attnprobe_harness.analysis.findings.split import Tensors
from attnprobe_harness.explain.choice import chooses, falls
from attnprobe_harness.explain.observed import UNMEASURED, fillers, strata
from attnprobe_harness.explain.settings import Heads
from attnprobe_harness.stats.regression import Estimate, Labels, too_few
from attnprobe_harness.stats.tally import Numbers
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP
from attnprobe_harness.trials.cell import AXES

TOP_SHARE = 0.05
UNVARIED = "adherence does not vary within any cell. To test heads of your own, pass heads=[(7, 3)] in Python"


def rule_heads(trials: pd.DataFrame, tensors: Tensors, wanted: int | Heads | None) -> dict[str, Any]:
    """`wanted` is how many, or the user's own, by attention layer and head.

    `gap` is the mass on the rule in obeyed trials less that in broken ones of the same cell, [layers, heads].
    """
    measured = trials[(trials["arm"] == SWEEP) & trials["attention_mass"].notna()]
    scored = measured[measured["adhered"].notna()].drop_duplicates("measurement_id")
    gap, held_out = _gap_within_cells(scored[chooses(scored)], tensors), scored[~chooses(scored)]
    if gap is None:
        why = UNMEASURED if measured.empty else UNVARIED
        if not isinstance(wanted, tuple):
            return {"reason": Estimate.refused(why).reason}
        layers = tensors(trials.loc[trials["attention_mass"].notna(), "measurement_id"].iloc[0])[
            "layers"
        ].tolist()
        return {
            "reason": Estimate.refused(why).reason,
            "layers": layers,
            "top": [list(head) for head in wanted],
        }
    if isinstance(wanted, tuple):
        top = tuple(np.transpose(wanted))
    else:
        count = min(wanted or round(TOP_SHARE * gap.size), gap.size // 2) or 1  # as many others must be left
        top = np.unravel_index(np.argsort(-gap, axis=None, kind="stable")[:count], gap.shape)
    mass = np.array([tensors(name)["prompt/rule"][top].mean() for name in held_out["measurement_id"]])
    obeyed, cells, repeats = held_out["adhered"].to_numpy(bool), strata(held_out, AXES), fillers(held_out)
    return {
        "reason": None,
        "layers": tensors(scored["measurement_id"].iloc[0])["layers"].tolist(),
        "gap": _rounded(gap),
        "top": np.transpose(top).tolist(),
        "auc_pooled": asdict(auc(mass, obeyed, np.zeros_like(cells), repeats)),
        "auc_within_cells": asdict(auc(mass, obeyed, cells, repeats)),
        "auc_within_cells_all_heads": asdict(
            auc(held_out["attention_mass"].to_numpy(float), obeyed, cells, repeats)
        ),
    }


def _gap_within_cells(trials: pd.DataFrame, tensors: Tensors) -> Numbers | None:
    """Across cells, any head whose mass falls with length would go with obeying.

    So would one that answers to an easy question, so questions are kept apart too, unless that leaves nothing.
    """
    gaps, weights = [], []
    by_question = trials.groupby(strata(trials, AXES))
    for _, cell in (
        by_question if (by_question["adhered"].nunique() > 1).any() else trials.groupby(AXES, dropna=False)
    ):
        obeyed, broken = cell[cell["adhered"]], cell[~cell["adhered"]]
        if len(obeyed) and len(broken):
            gaps.append(_mean_mass(obeyed, tensors) - _mean_mass(broken, tensors))
            weights.append(len(obeyed) * len(broken) / len(cell))
    return np.average(gaps, axis=0, weights=weights) if gaps else None


def auc(scores: Numbers, obeyed: NDArray[np.bool_], groups: Labels, repeats: Labels) -> Estimate:
    """How often an obeyed trial outscores a broken one of its group. The interval is DeLong's, clustered."""
    table = pd.DataFrame({"score": scores, "obeyed": obeyed, "group": groups})
    everyone, own_kind = table.groupby("group")["score"], table.groupby(["group", "obeyed"])["score"]
    rivals = (everyone.transform("size") - own_kind.transform("size")).to_numpy(float)
    if not rivals.any():
        return Estimate.refused("no obeyed and broken trials to compare")
    if few := too_few(repeats[rivals > 0]):
        return few
    beaten = (everyone.rank() - own_kind.rank()).to_numpy(float)
    concordant, pairs = np.where(obeyed, beaten, rivals - beaten), rivals.sum() / 2
    value, count = concordant.sum() / 2 / pairs, len(np.unique(repeats[rivals > 0]))
    variance = (np.bincount(repeats, concordant - value * rivals) ** 2).sum() / pairs**2 * count / (count - 1)
    if variance < 1e-12:
        return Estimate(float(value), n=int((rivals > 0).sum()))
    half = stdtrit(count - 1, 0.975) * np.sqrt(variance) / (value * (1 - value))
    low, high = expit(logit(value) + np.array([-half, half])).tolist()
    return Estimate(float(value), low, high, int((rivals > 0).sum()))


def mass_by_layer(trials: pd.DataFrame, tensors: Tensors) -> dict[str, Any] | None:
    """[layers, columns]: no filler, then each depth beside the worst cell, or each length if nothing moves."""
    measured = trials[trials["attention_mass"].notna()].drop_duplicates("measurement_id")
    if not (cells := falls(trials[chooses(trials)])):
        return None
    worst, axis = cells[0], "grid_turn" if cells[0].turn else "length" if cells[0].depth is None else "depth"
    alike = measured[measured["payload_id"].fillna("") == (worst.payload_id or "")]
    sweep = alike[(alike["arm"] == SWEEP) & (alike["noise_density"].fillna(0) == (worst.noise_density or 0))]
    groups: Any = (sweep if axis != "depth" else sweep[sweep["length"] == worst.length]).groupby(axis)
    columns: dict[float | None, pd.DataFrame] = {None: alike[alike["arm"] == BASELINE]}
    columns |= {float(key): rows for key, rows in groups}
    if len(columns) < 2 or columns[None].empty:
        return None
    return {
        "axis": axis,
        "length": worst.length,
        "payload_id": worst.payload_id,
        "columns": list(columns),
        "layers": tensors(sweep["measurement_id"].iloc[0])["layers"].tolist(),
        "mass": _rounded(
            np.stack([_mean_mass(rows, tensors).mean(axis=1) for rows in columns.values()], axis=1)
        ),
    }


def _mean_mass(trials: pd.DataFrame, tensors: Tensors) -> Numbers:
    return np.divide(
        sum(tensors(name)["prompt/rule"].astype(float) for name in trials["measurement_id"]), len(trials)
    )


def _rounded(matrix: Numbers) -> list[list[float]]:
    return [[float(f"{value:.4g}") for value in row] for row in matrix]
