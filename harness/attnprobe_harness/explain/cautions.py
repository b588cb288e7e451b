"""What a reader should know before trusting a verdict."""

from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.config.suite import Rule
from attnprobe_harness.explain.effects import beside_the_sweep, effect, in_sight, of, verdict_pairs
from attnprobe_harness.explain.verdict import NOT_RESTORED, above, weigh
from attnprobe_harness.scoring.degenerate import LEGIBLE_TOKENS
from attnprobe_harness.store.interventions import UNFILLED
from attnprobe_harness.store.meta import RunMeta

LEAST_AGREEMENT = 0.8  # of a greedy sweep's verdicts with those of the fresh unbiased trials


def cautions(meta: RunMeta, rule: Rule, swept: pd.DataFrame, trials: pd.DataFrame) -> Iterator[str]:
    seen = in_sight(trials)
    verdict = _verdict(seen)
    by_check = _verdict(seen.assign(obeyed=seen["adhered"], broken_down=False))
    yield from _on_degenerate_replies(trials, verdict, by_check)
    if verdict == NOT_RESTORED:
        yield from _on_a_dose_that_helps(seen)
    if unscored := int(trials["obeyed"].isna().sum()):
        yield f"Replies that have no verdict, such as those cut at max_tokens, and are left out: {unscored:,}."
    if unseen := int((of(trials, "unbiased")["rule_visible"] == 0).sum()):
        yield f"Pairs in which no layer sees the rule, and which are left out of the share: {unseen:,}."
    if rule.expect and trials["expect_probability"].isna().any():
        yield "The probability of expect: is unknown where the model reasons first, or expect: has changed since."
    both = beside_the_sweep(trials, swept)
    sampled = meta.sampling.temperature
    if not sampled and len(both) and (alike := (both["fresh"] == both["swept"]).mean()) < LEAST_AGREEMENT:
        yield (
            f"Only {alike:.0%} of the fresh unbiased trials got the sweep's verdict. The verdict rests on the "
            "fresh trials alone, and so is about the model as transformers runs it."
        )


def _verdict(trials: pd.DataFrame) -> str | None:
    pairs = verdict_pairs(trials)
    return weigh(pairs).verdict if pairs else None


def _on_a_dose_that_helps(trials: pd.DataFrame) -> Iterator[str]:
    """The verdict tests one way to give attention back, so it must not be read as ruling out the others."""
    doses, helping = of(trials, "dose").groupby("bias"), []
    for bias, dosed in doses:
        gain = effect(dosed, of(trials, "unbiased"))
        over_placebo = effect(dosed, of(trials[trials["bias"] == bias], "placebo_dose"))
        if gain and over_placebo and above(gain.change, 0) and above(over_placebo.change, 0):
            helping.append(gain)
    if helping:
        best = max(helping, key=lambda gain: gain.change.value)
        yield (
            f"A bias of {best.bias:+g} on the rule in every head does take adherence from {best.before:.0%} to "
            f"{best.adherence.value:.0%} (n = {best.n:,}, the best of {len(doses)} doses), "
            "so attention is not ruled out."
        )


def _on_degenerate_replies(trials: pd.DataFrame, verdict: str | None, by_check: str | None) -> Iterator[str]:
    shares = {name: of(trials, name)["broken_down"] for name in (UNFILLED, "unbiased", "restore", "starve")}
    if marked := [
        f"{name} {marks.sum():,} of {len(marks):,}" for name, marks in shares.items() if marks.any()
    ]:
        yield f"Degenerate replies, which never count as obeying: {', '.join(marked)}."
    if verdict and by_check and by_check != verdict:
        yield f"By the check alone the verdict would be: {by_check}. Read the replies that are marked degenerate."
    for kind in sorted(set(trials.loc[~trials["broken_down"], "degenerate"].dropna()) - {"bare"}):
        yield f"Most replies that pass with no filler are marked {kind} too, so that mark is not held against any."
    if (trials["finish"] == "length").any() and (
        longest := trials["completion_tokens"].max()
    ) < LEGIBLE_TOKENS:
        yield f"Replies are cut at {longest} tokens, which may be too soon to show a loop or a recital."
