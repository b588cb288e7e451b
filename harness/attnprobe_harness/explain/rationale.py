"""A verdict in plain words."""

from attnprobe_harness.explain import verdict
from attnprobe_harness.explain.choice import MIN_FILLERS, repeats_to_evaluate
from attnprobe_harness.explain.effects import Effect
from attnprobe_harness.stats.intervals import Interval, wilson
from attnprobe_harness.stats.paired import Paired
from attnprobe_harness.store.interventions import UNFILLED


def never_followed(rate: float) -> str:
    return f"Adherence is {rate:.0%} with no filler, so there was nothing for length to take away."


def unseen(share: float) -> str:
    return (
        f"In {share:.0%} of the trials the rule is outside every layer's sliding window. It is out of sight "
        "rather than diluted, and no bias can reach it."
    )


def partly_seen(layers: float) -> str:
    return f"But only {layers:.0%} of the layers have the rule in their window, and the others cannot be restored."


def more_repeats(needed: int | None) -> str:
    if needed is None:
        return "No practical number of repeats would settle it."
    return f"Run the sweep with repeats: {needed} or more, then explain again."


def no_fall(repeats: int) -> str:
    return (
        f"In {repeats:,} repeats, no cell's adherence is {verdict.MATERIAL_LOSS * 100:.0f} points under its baseline. "
        f"A failure on under {wilson(0, repeats).high:.0%} of fillers could have gone unseen."
    )


def not_reproduced(swept: float, fresh: float) -> str:
    return (
        f"Adherence in these cells is {swept:.0%} in the sweep and {fresh:.0%} in fresh trials of the same prompts. "
        "This engine or these weights do not reproduce the failure, so they cannot explain it."
    )


def payload(outright: bool, starved: Effect | None) -> str:
    sentences = []
    if outright:
        sentences.append(
            "The payload breaks the rule with no filler too, so length is not needed for this loss."
        )
    if starved:
        sentences.append(f"Hiding the payload changes adherence by {_points(starved.change)}.")
    return " ".join(sentences)


def tested(finding: verdict.Finding, pairs: Paired, needed: int | None, outright: bool) -> str:
    baseline, unbiased, restored, placebo = map(pairs.mean, (UNFILLED, "unbiased", "restore", "placebo"))
    if finding.verdict == verdict.NEVER_FOLLOWED:
        return (
            f"In the fresh trials of the repeats evaluated, adherence is only {baseline:.0%} with no filler."
        )
    bare = "no filler or payload" if outright else "no filler"
    fell = f"Adherence is {baseline:.0%} with {bare} and {unbiased:.0%} in the cells explained"
    if finding.verdict == verdict.NO_LOSS:
        return f"{fell}: a loss of {_points(finding.loss)}. The fall that chose them did not recur on other repeats."
    sentences = [
        f"{fell}. Giving the rule the attention that it has in the short prompt brings it to {restored:.0%}.",
        f"Giving that attention to other text instead, as a placebo, gives {placebo:.0%}.",
    ]
    if share := finding.share:
        sentences.append(f"Beyond the placebo, that wins back {percent(share)} of the loss.")
    sentences.append(
        f"We also took attention away from the rule in the short prompt, which cost {_points(finding.starving)}."
    )
    return " ".join([*sentences, _conclusion(finding, pairs, needed)])


def _conclusion(finding: verdict.Finding, pairs: Paired, needed: int | None) -> str:
    if finding.verdict == verdict.DILUTION:
        return "Lost attention accounts for at least half of the loss."
    if finding.verdict == verdict.PARTLY:
        if verdict.above(finding.share, verdict.MOST):
            return "Attention wins back most of the loss, but taking it away is not shown to cause one."
        rest = "less than half" if verdict.below(finding.share, verdict.MOST) else "and perhaps for most"
        return f"Lost attention accounts for some of the loss, {rest}."
    if finding.verdict == verdict.NOT_RESTORED:
        if not verdict.below(pairs.share("restore", "unbiased"), verdict.MOST):
            return "Attention on filler does much the same, so the gain is not shown to come from the rule."
        return (
            "Giving the rule the attention that it has with no filler wins back less than half, if anything."
        )
    if pairs.fillers < MIN_FILLERS:
        cause = f"A verdict needs at least {repeats_to_evaluate(MIN_FILLERS)} repeats."
    else:
        cause = (
            "The interval is too wide."
            if verdict.above(finding.loss, 0)
            else "The loss itself may be chance."
        )
    return f"{cause} {more_repeats(needed)}"


def percent(share: Interval) -> str:
    bounds = (
        "no bounds" if share.low is None or share.high is None else f"{share.low:.0%} to {share.high:.0%}"
    )
    return f"{share.value:.0%} (95% interval: {bounds})"


def _points(change: Interval) -> str:
    unit = "point" if round(abs(change.value) * 100) == 1 else "points"
    return f"{change.value * 100:.0f} {unit}{change.bounds_in_points()}"
