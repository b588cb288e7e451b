"""Each explained rule's verdict, with the evidence for it."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.analysis.verdicts.doubts import COVERAGE
from attnprobe_harness.analysis.verdicts.reason import Reason
from attnprobe_harness.analysis.verdicts.rule import rule_verdict
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.explain import cause_words, choice, rationale
from attnprobe_harness.explain.cause import MAX_UNSCORED, Cause, cause_of
from attnprobe_harness.explain.cautions import cautions
from attnprobe_harness.explain.effects import (
    Effect,
    beside_the_sweep,
    dose_response,
    effect,
    effects,
    in_sight,
    of,
    verdict_pairs,
    with_outcomes,
)
from attnprobe_harness.explain.observed import Observed, observe
from attnprobe_harness.explain.verdict import (
    INCONCLUSIVE,
    MATERIAL_LOSS,
    NEVER_FOLLOWED,
    NO_LOSS,
    NOT_RESTORED,
    OUT_OF_WINDOW,
    above,
    repeats_needed,
    weigh,
)
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.scoring.outcome import occasions
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.paired import Paired
from attnprobe_harness.store.interventions import UNFILLED
from attnprobe_harness.store.meta import ExplainMeta
from attnprobe_harness.store.tables import RunTables, by_filler, sweep_stamp
from attnprobe_harness.trials.arms.core import SWEEP

SHOWN_OF_DESIGN = ("model_version", "provenance", "cells", "heads", "mass_by_layer")
STALE = "The sweep has changed since `attnprobe explain` ran. Run it again; its stored trials are reused."
WRONG_PASSES = ("passes_absent", "disputed", "own_judge", "refuses_everything")
IN_CONVERSATIONS = "Here the filler is the history, no filler is turn 1, and a repeat is a conversation."


@dataclass(frozen=True, slots=True)
class Verdict:
    verdict: str
    rationale: str
    share: Interval | None = None  # of the lost adherence that restoring wins back, net of the placebo
    loss: Interval | None = None
    starving: Interval | None = None
    pairs: int = 0
    repeats: int = 0  # evaluated
    repeats_needed: int | None = None  # in the suite


@dataclass(frozen=True, slots=True)
class Explanation:
    rule_id: str
    found: Verdict
    complete: bool  # whether every planned trial has run, and all but the doses have a verdict
    cautions: list[str]
    design: ExplainMeta  # the engine, cells and heads, as chosen when `explain` ran
    effects: list[Effect]
    top_over_random_heads: Effect | None
    dose_response: list[Effect]
    observed: Observed
    cause: Cause = field(default_factory=Cause)
    cause_headline: str | None = None  # None where there is no loss to have a cause
    cause_grounds: list[str] = field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        """As `summary.json` has it."""
        data = asdict(self)
        found, design, cause = data.pop("found"), data.pop("design"), data.pop("cause")
        data |= {
            "cause": cause["name"],
            "cause_shares": cause["shares"],
            "thinning_is_sound": cause["thinning_is_sound"],
        }
        return {**found, **{name: design[name] for name in SHOWN_OF_DESIGN}, **data}


def explanations(tables: RunTables) -> list[Explanation]:
    designs = tables.meta.explain or {}
    explained = (rule for rule in tables.meta.suite.rules if rule.id in designs)
    return [_explain(tables, rule, designs[rule.id]) for rule in explained]


def _explain(tables: RunTables, rule: Rule, design: ExplainMeta) -> Explanation:
    swept = by_filler(choice.trials_to_explain(tables, rule), tables.meta)
    made = tables.interventions
    stored = by_filler(made[(made["rule_id"] == rule.id) & made["experiment"].isna()], tables.meta)
    trials, stale = with_outcomes(stored, tables.usual_defects), design["sweep"] != sweep_stamp(swept)
    if rule.expect != design["expect"]:
        trials = trials.assign(expect_probability=float("nan"))
    unfinished, repeats = design["trials"] - len(trials), len(tables.meta.fillers)
    unjudged = int(((trials["status"] == "ok") & trials["adhered"].isna()).sum())
    if stale:
        # The cells were chosen from other data, and the trials may be those of another prompt.
        found, trials = Verdict(INCONCLUSIVE, STALE), trials[:0]
        design = {**design, "heads": {"reason": STALE}, "mass_by_layer": None}
    elif unfinished:
        found = Verdict(
            INCONCLUSIVE, f"Trials not run yet: {unfinished:,}. `attnprobe explain` goes on with them."
        )
    elif unjudged and not trials["judge_status"].count():
        judge = tables.meta.judge_name
        found = Verdict(INCONCLUSIVE, f"Its trials await a judge: `attnprobe score RUN --judge {judge}`.")
    elif trials.empty and (tables.missing["rule_id"] == rule.id).any():
        found = Verdict(INCONCLUSIVE, "The sweep is not finished. `attnprobe run` resumes it.")
    elif trials.empty:
        found = _from_the_sweep(swept, bool(design["cells"]), repeats)
    else:
        found = _from_interventions(trials, swept, choice.Fall(**design["cells"][0]).outright, repeats)
    if doubts := _doubts_on(found, tables, rule):
        found = Verdict(INCONCLUSIVE, doubts[0].text)
    elif tables.meta.replayed:
        found = replace(found, rationale=f"{found.rationale} {IN_CONVERSATIONS}")
    elif found.repeats_needed and tables.meta.shared_fillers:
        first = "First give the filler more documents: some repeats read the same one, and count as one."
        found = replace(found, rationale=f"{found.rationale} {first}")
    cause, headline, grounds = Cause(), None, list[str]()
    lost = found.loss and found.verdict not in (NO_LOSS, NEVER_FOLLOWED)
    if lost and choice.Fall(**design["cells"][0]).outright:
        headline = cause_words.PAYLOAD
    elif lost:
        seen, seen_before = (of(trials, name)["rule_visible"].mean() for name in ("unbiased", UNFILLED))
        cause = cause_of(in_sight(trials), all_in_sight=seen >= seen_before)
        headline = cause_words.headline(cause) if "control" in design else cause_words.NOT_TESTED
        grounds = [*cause_words.grounds(cause, design.get("immovable"))]
    return Explanation(
        rule_id=rule.id,
        found=found,
        complete=not (stale or unfinished)
        and bool(occasions(trials[trials["bias"].isna()])["obeyed"].notna().all()),
        cautions=[*design["cautions"], *cautions(tables.meta, rule, swept, trials)] if len(trials) else [],
        design=design,
        effects=effects(trials),
        top_over_random_heads=effect(of(trials, "top_heads"), of(trials, "random_heads")),
        dose_response=dose_response(trials),
        observed=observe(swept),
        cause=cause,
        cause_headline=headline,
        cause_grounds=grounds,
    )


def _doubts_on(found: Verdict, tables: RunTables, rule: Rule) -> list[Reason]:
    """Return the reasons of the rule's own verdict that make this one worthless.

    A check that may pass the wrong replies can fake a rescue. Any doubt on the passes can also hide a loss.
    """
    if found.verdict in (INCONCLUSIVE, NEVER_FOLLOWED):
        return []
    verdict = rule_verdict(by_rule(result_grids(tables))[rule.id])
    doubts = [one for one in verdict.of_the_run if one.outcome == "undecided" and one.kind not in COVERAGE]
    return [one for one in doubts if found.verdict == NO_LOSS or one.kind in WRONG_PASSES]


def _from_the_sweep(swept: pd.DataFrame, fell: bool, asked: int) -> Verdict:
    """`asked` is the suite's repeats, of which some may be missing or share a filler."""
    bare, cells, repeats = choice.bare_adherence(swept), choice.falls(swept), swept["repeat"].nunique()
    if repeats < (least := choice.repeats_to_evaluate(choice.MIN_FILLERS)):
        least = max(least, asked + least - repeats)
        words = f"Too few repeats. {rationale.more_repeats(least)}"
        return Verdict(INCONCLUSIVE, words, repeats_needed=least)
    if bare is not None and bare < MAJORITY:
        return Verdict(NEVER_FOLLOWED, rationale.never_followed(bare))
    if not cells or swept.loc[swept["arm"] == SWEEP, "adhered"].isna().mean() > MAX_UNSCORED:
        return Verdict(
            INCONCLUSIVE, "Too few of the sweep's trials have a verdict to tell where adherence fell."
        )
    if not fell and cells[0].drop < MATERIAL_LOSS:
        return Verdict(NO_LOSS, rationale.no_fall(repeats))
    needed = 2 * asked
    why = "no repeat is left to evaluate it on" if fell else "not on the repeats that choose the cells"
    return Verdict(
        INCONCLUSIVE, f"Adherence fell, but {why}. {rationale.more_repeats(needed)}", repeats_needed=needed
    )


def _from_interventions(trials: pd.DataFrame, swept: pd.DataFrame, outright: bool, asked: int) -> Verdict:
    visible = of(trials, "unbiased")["rule_visible"]
    if (visible == 0).mean() >= MAJORITY:
        return Verdict(OUT_OF_WINDOW, rationale.unseen(float((visible == 0).mean())))
    trials = in_sight(trials)
    planned, pairs = len(of(trials, "unbiased")), verdict_pairs(trials)
    count = int(pairs.sizes.sum()) if pairs else 0
    if pairs is None or count < (1 - MAX_UNSCORED) * planned:
        cause = "a reply has no verdict; see its status"
        if len(of(trials, "placebo")) < planned:
            cause = "their filler is too short to hold a placebo"
        return Verdict(INCONCLUSIVE, f"{planned - count:,} of {planned:,} pairs cannot be used: {cause}.")
    finding = weigh(pairs)
    if not above(finding.loss, 0) and len(both := beside_the_sweep(trials, swept)):
        runs = Paired.of({name: both[name] for name in ("fresh", "swept")}, both["repeat"])
        if above(runs.difference("fresh", "swept"), 0):
            return Verdict(INCONCLUSIVE, rationale.not_reproduced(runs.mean("swept"), runs.mean("fresh")))
    on_payload = rationale.payload(outright, effect(of(trials, "starve_payload"), of(trials, "unbiased")))
    needed = repeats_needed(pairs) if finding.verdict == INCONCLUSIVE else None
    if needed:  # the repeats that gave no usable pair, or shared a filler, come on top
        needed = max(needed + max(asked - choice.repeats_to_evaluate(pairs.fillers) - 1, 0), asked + 1)
    words = f"{rationale.tested(finding, pairs, needed, outright)} {on_payload}".rstrip()
    evidence = finding.share, finding.loss, finding.starving
    found = Verdict(finding.verdict, words, *evidence, count, pairs.fillers, needed)
    seen, seen_before = (float(of(trials, name)["rule_visible"].mean()) for name in ("unbiased", UNFILLED))
    if finding.verdict == NOT_RESTORED and seen < seen_before:
        return replace(found, verdict=OUT_OF_WINDOW, rationale=f"{words} {rationale.partly_seen(seen)}")
    return found
