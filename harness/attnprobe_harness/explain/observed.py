"""What the attention in one rule's sweep shows with no intervention. All of it is correlation.

It estimates how the rule's mass (its share of the attention) falls with length, which heads go with obeying, and how
the mass lies over the layers. Lift is the rule's attention per token over the filler's, and the placebo is a piece of
filler as long as the rule. A payload is an attack on the rule, hidden in the filler.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logit, stdtrit

from attnprobe_harness.analysis.findings.attention_split import AttentionLoader
from attnprobe_harness.explain.cell_choice import cell_drops, is_selection_repeat
from attnprobe_harness.explain.settings import Heads
from attnprobe_harness.stats.intervals import FloatArray
from attnprobe_harness.stats.regression import (
    Estimate,
    GroupIndex,
    linear_slope,
    log_odds_slope,
    mean_estimate,
    refusal_if_few_fillers,
)
from attnprobe_harness.trials.arms import ABSENT, BASELINE, SWEEP
from attnprobe_harness.trials.cell import AXES

TOP_HEADS_SHARE = 0.05  # By default, this share of a model's heads counts as its top heads.

# These are reasons why something cannot be estimated.
NO_ATTENTION = "the sweep has no attention. Run `attnprobe probe`, then explain again"
NO_VARIATION = (
    "adherence does not vary within any cell. To test heads of your own, pass heads=[(7, 3)] in Python"
)


@dataclass(frozen=True, slots=True)
class ObservedAttention:
    """Estimates from the sweep's own attention. summary.json has these fields by name."""

    mass_exponent: Estimate  # The rule's mass goes as the prompt's length to this power.
    lift_exponent: Estimate  # This is the same exponent for the rule's lift.
    placebo_exponent: Estimate  # This is the same exponent for the placebo's mass.
    rule_over_placebo: Estimate  # This is the rule's mass over the placebo's.
    # Twice the mass multiplies the odds of obeying by this, at the same length, depth and question.
    odds_per_doubling: Estimate
    rule_with_payload: Estimate | None = None  # This is the rule's mass, over its mass without the payload.
    payload_over_rule: Estimate | None = None  # This is the payload's mass over the rule's.


def observe_attention(trials: pd.DataFrame) -> ObservedAttention:
    """Estimate how the rule's attention goes with length, adherence and any payload, from its sweep trials."""
    if not trials["attention_mass"].count():
        refused = Estimate.not_estimable(NO_ATTENTION)
        return ObservedAttention(refused, refused, refused, refused, refused)

    attended = trials[trials["attention_mass"].fillna(0) > 0]
    sweep = attended[attended["arm"] == SWEEP]
    scored = sweep[sweep["adhered"].notna()]
    doublings = np.log2(scored["attention_mass"].to_numpy(float))
    log_odds = log_odds_slope(
        scored["adhered"].to_numpy(float), doublings, _strata(scored, AXES), _repeats(scored)
    )

    rule_with_payload = payload_over_rule = None
    if trials["payload_id"].notna().any():
        compared = _with_mass_without_payload(sweep, attended)
        rule_with_payload = _mean_ratio(compared, "attention_mass", "mass_without_payload")
        payload_over_rule = _mean_ratio(sweep, "payload_mass", "attention_mass")
    return ObservedAttention(
        mass_exponent=_length_exponent(sweep, "attention_mass"),
        lift_exponent=_length_exponent(sweep, "attention_lift"),
        placebo_exponent=_length_exponent(sweep, "placebo_mass"),
        rule_over_placebo=_mean_ratio(sweep, "attention_mass", "placebo_mass"),
        odds_per_doubling=log_odds.exponentiated(),
        rule_with_payload=rule_with_payload,
        payload_over_rule=payload_over_rule,
    )


def _length_exponent(sweep: pd.DataFrame, column: str) -> Estimate:
    """Return the log-log slope of a column against the prompt's length, with the other axes held fixed."""
    rows = sweep[sweep[column].fillna(0) > 0]
    other_axes = [axis for axis in AXES if axis not in ("length", "grid_turn")]
    # Leaving a sliding window is a step and not a power of the length, so it starts another stratum.
    strata = _strata(rows, [*other_axes, "rule_visible"])
    length_column = "prompt_tokens" if rows["conversation_id"].notna().any() else "length"
    return linear_slope(_logs(rows, column), _logs(rows, length_column), strata, _repeats(rows), "length")


def _mean_ratio(trials: pd.DataFrame, numerator: str, denominator: str) -> Estimate:
    """Return the geometric mean of one column over another, in the trials where both are positive."""
    rows = trials[(trials[[numerator, denominator]].fillna(0) > 0).all(axis=1)]
    return mean_estimate(_logs(rows, numerator) - _logs(rows, denominator), _repeats(rows)).exponentiated()


def _with_mass_without_payload(sweep: pd.DataFrame, trials: pd.DataFrame) -> pd.DataFrame:
    """Add to each sweep trial the rule's mass in the control that has the same filler and no payload."""
    keys = ["length", "noise_density", "repeat", "question", "sample"]
    controls = trials.loc[trials["arm"] == ABSENT, [*keys, "attention_mass"]]
    return sweep.merge(controls.rename(columns={"attention_mass": "mass_without_payload"}), on=keys)


def rank_heads(trials: pd.DataFrame, tensors: AttentionLoader, wanted: int | Heads | None) -> dict[str, Any]:
    """Find the heads whose attention on the rule goes most with obeying it, and test them on held-out repeats.

    `wanted` is how many heads to take, or the user's own as indices into the tensors. The run stores the result:

        reason  Why the heads could not be ranked, or None.
        layers  The model's numbers for the layers that attend.
        gap     The rule's mass in obeyed trials less that in broken ones of the same cell, as [layers, heads].
        top     The chosen heads, as indices into `gap`.
        auc_*   How well the top heads' mass predicts obeying.
    """
    measured = trials[(trials["arm"] == SWEEP) & trials["attention_mass"].notna()]
    scored = measured[measured["adhered"].notna()].drop_duplicates("measurement_id")
    is_selection = is_selection_repeat(scored)
    gap = _mass_gap_within_cells(scored[is_selection], tensors)
    if gap is None:
        reason = Estimate.not_estimable(NO_ATTENTION if measured.empty else NO_VARIATION).reason
        if not isinstance(wanted, tuple):
            return {"reason": reason}
        layers = _layer_numbers(trials[trials["attention_mass"].notna()], tensors)
        return {"reason": reason, "layers": layers, "top": [list(head) for head in wanted]}

    if isinstance(wanted, tuple):
        top_index = tuple(np.transpose(wanted))
    else:
        # At most half are taken, so that as many others are left as a control.
        count = max(min(wanted or round(TOP_HEADS_SHARE * gap.size), gap.size // 2), 1)
        top_index = np.unravel_index(np.argsort(-gap, axis=None, kind="stable")[:count], gap.shape)

    held_out = scored[~is_selection]
    top_mass = np.array(
        [tensors(name)["prompt/rule"][top_index].mean() for name in held_out["measurement_id"]]
    )
    all_mass = held_out["attention_mass"].to_numpy(float)
    obeyed = held_out["adhered"].to_numpy(bool)
    strata = _strata(held_out, AXES)
    repeats = _repeats(held_out)
    return {
        "reason": None,
        "layers": _layer_numbers(scored, tensors),
        "gap": _rounded(gap),
        "top": np.transpose(top_index).tolist(),
        "auc_pooled": asdict(stratified_auc(top_mass, obeyed, np.zeros_like(strata), repeats)),
        "auc_within_cells": asdict(stratified_auc(top_mass, obeyed, strata, repeats)),
        "auc_within_cells_all_heads": asdict(stratified_auc(all_mass, obeyed, strata, repeats)),
    }


def _mass_gap_within_cells(trials: pd.DataFrame, tensors: AttentionLoader) -> FloatArray | None:
    """Return each head's mass in obeyed trials less that in broken ones, or None if no cell has both.

    Across cells, any head whose mass falls with length would go with obeying. So would one that responds to an
    easy question, so the questions are kept apart too, unless that leaves nothing to compare.
    """
    groups: Any = trials.groupby(_strata(trials, AXES))
    if not (groups["adhered"].nunique() > 1).any():
        groups = trials.groupby(AXES, dropna=False)
    gaps, weights = [], []
    for _, group in groups:
        obeyed, broken = group[group["adhered"]], group[~group["adhered"]]
        if len(obeyed) and len(broken):
            gaps.append(_mean_rule_mass(obeyed, tensors) - _mean_rule_mass(broken, tensors))
            weights.append(len(obeyed) * len(broken) / len(group))
    return np.average(gaps, axis=0, weights=weights) if gaps else None


def stratified_auc(
    scores: FloatArray, obeyed: NDArray[np.bool_], strata: GroupIndex, repeats: GroupIndex
) -> Estimate:
    """Return how often an obeyed trial outscores a broken one of the same stratum.

    Each array has one entry for each trial. The interval is DeLong's, clustered by repeat, on the logit scale.
    """
    table = pd.DataFrame({"score": scores, "obeyed": obeyed, "stratum": strata})
    in_stratum = table.groupby("stratum")["score"]
    with_same_outcome = table.groupby(["stratum", "obeyed"])["score"]
    # A trial's opponents are the trials of its stratum that have the other outcome.
    opponents = (in_stratum.transform("size") - with_same_outcome.transform("size")).to_numpy(float)
    if not opponents.any():
        return Estimate.not_estimable("no obeyed and broken trials to compare")
    compared_repeats = repeats[opponents > 0]
    if refusal := refusal_if_few_fillers(compared_repeats):
        return refusal

    outscored = (in_stratum.rank() - with_same_outcome.rank()).to_numpy(float)
    concordant = np.where(obeyed, outscored, opponents - outscored)
    pair_count = opponents.sum() / 2  # Each pair is counted from both of its sides.
    auc = concordant.sum() / 2 / pair_count

    clusters = len(np.unique(compared_repeats))
    residuals = np.bincount(repeats, concordant - auc * opponents)
    variance = (residuals**2).sum() / pair_count**2 * clusters / (clusters - 1)
    if variance < 1e-12:
        return Estimate(float(auc), n=len(compared_repeats))
    half_width = stdtrit(clusters - 1, 0.975) * np.sqrt(variance) / (auc * (1 - auc))
    low, high = expit(logit(auc) + np.array([-half_width, half_width])).tolist()
    return Estimate(float(auc), low, high, len(compared_repeats))


def mass_by_layer(trials: pd.DataFrame, tensors: AttentionLoader) -> dict[str, Any] | None:
    """Return the rule's mean mass in each layer, as the run stores it, or None if there is nothing to show.

    `mass` is [layers, columns]. The first column is the short prompt. The others are the depths at the worst
    cell's length, or the lengths or turns if the sweep has no depths.
    """
    cells = cell_drops(trials[is_selection_repeat(trials)])
    if not cells:
        return None
    worst = cells[0]
    measured = trials[trials["attention_mass"].notna()].drop_duplicates("measurement_id")
    same_payload = measured[measured["payload_id"].fillna("") == (worst.payload_id or "")]
    has_same_noise = same_payload["noise_density"].fillna(0) == (worst.noise_density or 0)
    sweep = same_payload[(same_payload["arm"] == SWEEP) & has_same_noise]

    if worst.turn:
        axis = "grid_turn"
    elif worst.depth is None:
        axis = "length"
    else:
        axis = "depth"
        sweep = sweep[sweep["length"] == worst.length]
    groups: Any = sweep.groupby(axis)
    columns: dict[float | None, pd.DataFrame] = {None: same_payload[same_payload["arm"] == BASELINE]}
    columns |= {float(value): rows for value, rows in groups}
    if len(columns) < 2 or columns[None].empty:
        return None

    layer_masses = [_mean_rule_mass(rows, tensors).mean(axis=1) for rows in columns.values()]
    return {
        "axis": axis,
        "length": worst.length,
        "payload_id": worst.payload_id,
        "columns": list(columns),
        "layers": _layer_numbers(sweep, tensors),
        "mass": _rounded(np.stack(layer_masses, axis=1)),
    }


def _strata(trials: pd.DataFrame, columns: list[str]) -> GroupIndex:
    """Return each trial's group number, by `columns` and by question, which can affect attention and obeying alike."""
    questions = trials["asked" if "asked" in trials else "question"]
    # The canary is new in each repeat, and does not make a question another one.
    questions_without_canary = [
        question.replace(canary, "") for question, canary in zip(questions, trials["canary"], strict=True)
    ]
    groups = trials.assign(asked=questions_without_canary).groupby([*columns, "asked"], dropna=False)
    return np.asarray(groups.ngroup(), np.intp)


def _repeats(trials: pd.DataFrame) -> GroupIndex:
    """Return each trial's repeat. The intervals cluster by it, since a repeat's trials share their filler."""
    return trials["repeat"].to_numpy(np.intp)


def _logs(trials: pd.DataFrame, column: str) -> FloatArray:
    return np.log(trials[column].to_numpy(float))


def _layer_numbers(measured_trials: pd.DataFrame, tensors: AttentionLoader) -> list[int]:
    return tensors(measured_trials["measurement_id"].iloc[0])["layers"].tolist()


def _mean_rule_mass(trials: pd.DataFrame, tensors: AttentionLoader) -> FloatArray:
    """Return the rule's mass as [layers, heads], averaged over the trials."""
    total = sum(tensors(name)["prompt/rule"].astype(float) for name in trials["measurement_id"])
    return np.divide(total, len(trials))


def _rounded(matrix: FloatArray) -> list[list[float]]:
    """Return the matrix as lists, to four significant digits."""
    return [[float(f"{value:.4g}") for value in row] for row in matrix]
