"""Why the attention was lost: the rule's distance from the question, or the filler crowding it out."""

from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from attnprobe_harness.explain.choice import MIN_FILLERS
from attnprobe_harness.explain.effects import of
from attnprobe_harness.explain.verdict import MOST, above, below
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.paired import Paired
from attnprobe_harness.store.interventions import UNFILLED

Name = Literal["distance", "crowding", "either", "both", "neither", "inconclusive"]
NEAR, THINNED, TOGETHER, NEAR_PLACEBO = "near", "thinned", "near_thinned", "near_placebo"
MASKED = "mask_filler"
CONTROL, THINNED_CONTROL = "control", "thinned_control"  # in a cell that holds
# Each remedy's share is net of the best of these.
REMEDIES = {NEAR: ("unbiased", NEAR_PLACEBO), THINNED: ("unbiased",), TOGETHER: ("unbiased", NEAR_PLACEBO)}
MOST_HARM = 0.25  # of a holding cell's adherence, for thinning to count
MORE_CROWDED = (
    1.2  # times the holding cell, past which the filler that thinning leaves may still be what loses the rule
)
MAX_UNSCORED = 0.1  # of the pairs


@dataclass(frozen=True, slots=True)
class Cause:
    name: Name = "inconclusive"
    shares: dict[str, Interval | None] = field(default_factory=lambda: dict.fromkeys(REMEDIES))  # of the loss
    enough: dict[str, bool | None] = field(default_factory=lambda: dict.fromkeys(REMEDIES))  # None is unknown
    thinning_is_sound: bool | None = None  # None where nothing shows it
    control: tuple[float, float] | None = None  # the holding cell's adherence, without and with thinning
    all_hidden: Interval | None = None  # the share of `mask_filler`, where that is enough and thinning is not
    still_crowded: bool = False

    def counts(self, remedy: str) -> bool:
        """Whether its share says anything about the cause."""
        spoilt = not self.thinning_is_sound or (self.still_crowded and not above(self.shares[remedy], MOST))
        return remedy == NEAR or not (spoilt or (remedy == THINNED and self.all_hidden))


def cause_of(trials: pd.DataFrame, all_in_sight: bool = True) -> Cause:
    """`trials` are one rule's interventions, with their outcomes."""
    pairs = {name: _pairs(trials, UNFILLED, name, *controls) for name, controls in REMEDIES.items()}
    thinned, holding = (of(trials, name)["filler_mass"].astype(float).mean() for name in (THINNED, CONTROL))
    masked = _pairs(trials, UNFILLED, MASKED, "unbiased")
    return weigh_cause(
        pairs,
        _pairs(trials, CONTROL, THINNED_CONTROL),
        masked,
        all_in_sight,
        1 - holding > MORE_CROWDED * (1 - thinned),
    )


def weigh_cause(
    pairs: dict[str, Paired | None],
    control: Paired | None,
    masked: Paired | None = None,
    all_in_sight: bool = True,
    still_crowded: bool = False,
) -> Cause:
    shares = {name: found.share(name, *REMEDIES[name]) if found else None for name, found in pairs.items()}
    enough = {name: _is_enough(pairs[name], shares[name]) for name in REMEDIES}
    sound = _leaves_it_holding(control)
    if sound is None and (enough[THINNED] or enough[TOGETHER]):
        sound = True  # no cell of the sweep tells, but a thinned prompt is seen to hold
    if not sound:
        enough |= {THINNED: None, TOGETHER: None}
    if still_crowded:
        enough |= {THINNED: enough[THINNED] or None, TOGETHER: enough[TOGETHER] or None}
    # Hiding all of the filler can break a model, so its failure shows nothing. Its success does.
    all_hidden = masked.share(MASKED, "unbiased") if masked and not enough[THINNED] else None
    all_hidden = all_hidden if _is_enough(masked, all_hidden) else None
    enough[THINNED] = True if all_hidden else enough[THINNED]
    if not all_in_sight:  # no move brings the rule back into a window, so a failure does not clear distance
        enough |= {NEAR: enough[NEAR] or None, TOGETHER: enough[TOGETHER] or None}
    rates = (control.mean(CONTROL), control.mean(THINNED_CONTROL)) if control else None
    return Cause(_name(enough), shares, enough, sound, rates, all_hidden, bool(still_crowded))


def _name(enough: dict[str, bool | None]) -> Name:
    names: dict[tuple[bool | None, bool | None], Name] = {
        (True, False): "distance",
        (False, True): "crowding",
        (True, True): "either",
        (False, False): "inconclusive"
        if enough[TOGETHER] is None
        else "both"
        if enough[TOGETHER]
        else "neither",
    }
    return names.get((enough[NEAR], enough[THINNED]), "inconclusive")


def _is_enough(pairs: Paired | None, share: Interval | None) -> bool | None:
    """Whether it surely wins back half of a loss that is surely there, or surely does not."""
    if pairs is None or pairs.fillers < MIN_FILLERS or pairs.mean(UNFILLED) < MAJORITY:
        return None
    if not above(pairs.difference(UNFILLED, "unbiased"), 0):
        return None
    return True if above(share, MOST) else False if below(share, MOST) else None


def _leaves_it_holding(control: Paired | None) -> bool | None:
    if control is None or (holding := control.mean(CONTROL)) < MAJORITY:
        return None
    return control.difference(CONTROL, THINNED_CONTROL).value <= MOST_HARM * holding


def _pairs(trials: pd.DataFrame, *names: str) -> Paired | None:
    """None unless nearly every pair has all of these outcomes."""
    first = of(trials, names[0])
    table = (
        pd.DataFrame({name: of(trials, name)["obeyed"] for name in names})
        .assign(repeat=first["repeat"])
        .dropna()
    )
    if table.empty or len(table) < (1 - MAX_UNSCORED) * len(first):
        return None
    return Paired.of({name: table[name] for name in names}, table["repeat"])
