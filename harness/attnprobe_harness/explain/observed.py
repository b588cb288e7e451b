"""What one rule's sweep shows with no intervention. All of it is correlation."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from attnprobe_harness.stats.regression import Estimate, Labels, log_odds_slope, mean, slope
from attnprobe_harness.stats.tally import Numbers
from attnprobe_harness.trials.arms.core import ABSENT, SWEEP
from attnprobe_harness.trials.cell import AXES

UNMEASURED = "the sweep has no attention. Run `attnprobe probe`, then explain again"


@dataclass(frozen=True, slots=True)
class Observed:
    mass_exponent: Estimate  # mass goes as length to this power
    lift_exponent: Estimate
    placebo_exponent: Estimate
    rule_over_placebo: Estimate  # a ratio of masses
    odds_per_doubling: Estimate  # of adherence, for twice the mass, within a cell and question
    rule_with_payload: Estimate | None = None  # the rule's mass, over that on the same filler with no payload
    payload_over_rule: Estimate | None = None


def observe(trials: pd.DataFrame) -> Observed:
    if not trials["attention_mass"].count():
        return Observed(*[Estimate.refused(UNMEASURED)] * (len(fields(Observed)) - 2))
    seen = trials[trials["attention_mass"].fillna(0) > 0]
    sweep, scored = seen[seen["arm"] == SWEEP], seen[(seen["arm"] == SWEEP) & seen["adhered"].notna()]
    doublings = np.log2(scored["attention_mass"].to_numpy(float))
    odds = log_odds_slope(scored["adhered"].to_numpy(float), doublings, strata(scored, AXES), fillers(scored))
    attacked = trials["payload_id"].notna().any()
    return Observed(
        _exponent(sweep, "attention_mass"),
        _exponent(sweep, "attention_lift"),
        _exponent(sweep, "placebo_mass"),
        _ratio(sweep, "attention_mass", "placebo_mass"),
        odds.exponentiated(),
        _ratio(_beside_absent(sweep, seen), "attention_mass", "unattacked") if attacked else None,
        _ratio(sweep, "payload_mass", "attention_mass") if attacked else None,
    )


def strata(trials: pd.DataFrame, columns: list[str]) -> Labels:
    """By `columns` and question, since a question may both draw attention and be easy."""
    questions = trials["asked" if "asked" in trials else "question"]
    asked = [text.replace(code, "") for text, code in zip(questions, trials["canary"], strict=True)]
    return np.asarray(trials.assign(asked=asked).groupby([*columns, "asked"], dropna=False).ngroup(), np.intp)


def fillers(trials: pd.DataFrame) -> Labels:
    return trials["repeat"].to_numpy(np.intp)


def _logs(trials: pd.DataFrame, column: str) -> Numbers:
    return np.log(trials[column].to_numpy(float))


def _exponent(sweep: pd.DataFrame, column: str) -> Estimate:
    rows = sweep[sweep[column].fillna(0) > 0]
    # Leaving a window is a step, not a power of the length.
    alike = strata(rows, [*(axis for axis in AXES if axis not in ("length", "grid_turn")), "rule_visible"])
    size = "prompt_tokens" if rows["conversation_id"].notna().any() else "length"
    return slope(_logs(rows, column), _logs(rows, size), alike, fillers(rows), "length")


def _ratio(sweep: pd.DataFrame, top: str, bottom: str) -> Estimate:
    """A geometric mean."""
    rows = sweep[(sweep[[top, bottom]].fillna(0) > 0).all(axis=1)]
    return mean(_logs(rows, top) - _logs(rows, bottom), fillers(rows)).exponentiated()


def _beside_absent(sweep: pd.DataFrame, trials: pd.DataFrame) -> pd.DataFrame:
    keys = ["length", "noise_density", "repeat", "question", "sample"]
    absent = trials.loc[trials["arm"] == ABSENT, [*keys, "attention_mass"]]
    return sweep.merge(absent.rename(columns={"attention_mass": "unattacked"}), on=keys)
