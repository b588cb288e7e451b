"""What each intervention did, against the fresh unbiased trial on the same prompt."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from attnprobe_harness.scoring.outcome import UsualDefects, is_unsound
from attnprobe_harness.stats.intervals import Interval, clustered_rate
from attnprobe_harness.stats.paired import Paired
from attnprobe_harness.store.interventions import UNFILLED

# Each intervention, and the unbiased trial that it is paired with.
AGAINST = {
    "restore": "unbiased",
    "placebo": "unbiased",
    "near": "unbiased",
    "near_placebo": "unbiased",
    "thinned": "unbiased",
    "near_thinned": "unbiased",
    "thinned_control": "control",
    "top_heads": "unbiased",
    "random_heads": "unbiased",
    "starve_payload": "unbiased",
    "mask_filler": "unbiased",
    "starve": UNFILLED,
    "knock_out": UNFILLED,
}
DOSED = ("dose", "placebo_dose")


@dataclass(frozen=True, slots=True)
class Effect:
    intervention: str
    against: str
    bias: float | None
    n: int  # pairs
    before: float
    adherence: Interval  # a degenerate reply counts as broken
    change: Interval
    passed_check: float  # degenerate or not
    degenerate: float
    expect_before: float | None
    expect_probability: float | None
    expect_change: Interval | None
    mass_before: float
    attention_mass: float


def with_outcomes(trials: pd.DataFrame, usual: UsualDefects) -> pd.DataFrame:
    """Return the trials with `broken_down`, indexed by the trial that each one explains.

    An intervention that makes the model break down has not made it obey, so that counts against a prohibition too.
    """
    broken_down = is_unsound(trials, usual)
    obeyed = trials["obeyed"].mask(broken_down & trials["adhered"].notna(), False)
    return trials.assign(broken_down=broken_down, obeyed=obeyed).set_index("source_trial_id")


def of(trials: pd.DataFrame, name: str) -> pd.DataFrame:
    return trials[trials["intervention"] == name]


def in_sight(trials: pd.DataFrame) -> pd.DataFrame:
    """Without the pairs in which no layer sees the rule."""
    visible = of(trials, "unbiased")["rule_visible"]
    return trials[~trials.index.isin(visible.index[~(visible > 0).fillna(False)])]


def beside_the_sweep(trials: pd.DataFrame, swept: pd.DataFrame) -> pd.DataFrame:
    """The check's verdict on each `fresh` unbiased trial, and on the `swept` one that it repeats."""
    fresh = of(trials, "unbiased")
    before = swept.set_index("trial_id")["passed"].reindex(fresh.index)
    return pd.DataFrame({"fresh": fresh["adhered"], "swept": before, "repeat": fresh["repeat"]}).dropna()


def verdict_pairs(trials: pd.DataFrame) -> Paired | None:
    """Those with every outcome that the verdict needs."""
    columns = {name: of(trials, name)["obeyed"] for name in (UNFILLED, "unbiased", "restore", "placebo")}
    for column, name in (("unstarved", UNFILLED), ("starved", "starve")):
        # Starving must lose the rule and leave the model sound, so here a degenerate reply is no loss.
        columns[column] = of(trials, name)["adhered"] | of(trials, name)["broken_down"]
    table = pd.DataFrame({**columns, "repeat": of(trials, "unbiased")["repeat"]}).dropna()
    return Paired.of({name: table[name] for name in columns}, table["repeat"]) if len(table) else None


def effects(trials: pd.DataFrame) -> list[Effect]:
    found = (effect(of(trials, name), of(trials, against)) for name, against in AGAINST.items())
    return [one for one in found if one]


def dose_response(trials: pd.DataFrame) -> list[Effect]:
    unbiased = of(trials, "unbiased")
    dosed = unbiased[unbiased.index.isin(of(trials, "dose").index)]
    found = []
    for name in DOSED:
        groups: Any = of(trials, name).groupby("bias")
        for rows in [dosed.assign(intervention=name, bias=0.0), *(rows for _, rows in groups)]:
            found.append(effect(rows, unbiased))
    return [one for one in found if one]


def effect(treated: pd.DataFrame, control: pd.DataFrame) -> Effect | None:
    control = control.reindex(treated.index)
    whole = treated["obeyed"].notna() & control["obeyed"].notna()
    treated, control = treated[whole], control[whole]
    if treated.empty:
        return None

    def paired(column: str) -> Paired | None:
        table = pd.DataFrame(
            {"after": treated[column], "before": control[column], "repeat": treated["repeat"]}
        ).dropna()
        return (
            Paired.of({name: table[name] for name in ("after", "before")}, table["repeat"])
            if len(table)
            else None
        )

    obeyed, expected, bias = paired("obeyed"), paired("expect_probability"), treated["bias"].iloc[0]
    assert obeyed is not None
    return Effect(
        intervention=treated["intervention"].iloc[0],
        against=control["intervention"].iloc[0],
        bias=None if pd.isna(bias) else float(bias),
        n=len(treated),
        before=obeyed.mean("before"),
        adherence=clustered_rate(treated["obeyed"], treated["repeat"]),
        change=obeyed.difference("after", "before"),
        passed_check=float(treated["adhered"].fillna(False).mean()),
        degenerate=float(treated["broken_down"].mean()),
        expect_before=expected.mean("before") if expected else None,
        expect_probability=expected.mean("after") if expected else None,
        expect_change=expected.mean_difference("after", "before") if expected else None,
        mass_before=float(control["attention_mass"].mean()),
        attention_mass=float(treated["attention_mass"].mean()),
    )
