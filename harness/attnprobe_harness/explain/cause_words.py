"""A cause in plain words."""

from collections.abc import Iterator

from attnprobe_harness.explain.cause import NEAR, THINNED, TOGETHER, Cause
from attnprobe_harness.explain.rationale import percent

HEADLINES = {
    "distance": "The rule is lost because it is far from the question. The filler is not crowding it out.",
    "crowding": "The rule is lost because the filler crowds it out. Its distance from the question is not the cause.",
    "either": "It takes both distance and crowding to lose the rule, so removing either one brings it back.",
    "both": "Distance and crowding each lose the rule, so it comes back only when both are removed.",
    "neither": "Neither distance nor crowding explains the loss: the rule stays lost with both removed.",
}
REMEDIES = {
    NEAR: "Moving the rule near the question, with all of the filler in view,",
    THINNED: "Hiding most of the filler, with the rule left where it is,",
    TOGETHER: "Doing both",
}
PAYLOAD = (
    "The payload breaks the rule with no filler too, so neither distance nor crowding is needed to lose it."
)
NOT_TESTED = "Why the attention was lost has not been tested. `attnprobe explain` adds those trials."


def headline(cause: Cause) -> str:
    if cause.name != "inconclusive":
        return HEADLINES[cause.name]
    if cause.enough[NEAR]:
        return (
            "The rule's distance from the question is a cause. Whether other text also crowds it out, by taking "
            "its attention, is not shown."
        )
    if cause.enough[THINNED]:
        return "Crowding by the filler is a cause. Whether distance is one too is not shown."
    return "These trials do not tell whether distance or crowding loses the rule."


def grounds(cause: Cause, immovable: str | None) -> Iterator[str]:
    for name, share in cause.shares.items():
        if share:
            yield f"{REMEDIES[name]} wins back {percent(share)} of the loss."
    if immovable:
        yield f"This model's keys cannot be moved, since {immovable}. So distance is not tested."
    if cause.all_hidden:
        yield f"Hiding all of the filler wins back {percent(cause.all_hidden)}, so even a little of it crowds the rule."
    elif cause.still_crowded and not cause.enough[THINNED]:
        yield "The filler that stays in view still takes more attention than in a cell that holds, so it may be enough."
    elif cause.thinning_is_sound is False and cause.control:
        before, after = cause.control
        yield f"Hiding the filler does not count here: it takes a cell that holds from {before:.0%} to {after:.0%}."
    elif cause.thinning_is_sound is None and cause.shares[THINNED]:
        yield "Hiding the filler does not count here: no cell holds, to show that it is harmless. Add a shorter length."
