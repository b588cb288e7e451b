"""Draws the samples on which models are compared, and tabulates one model's verdicts on them.

A sample is one rule and one question in one long prompt. They are drawn from the grid by a seed, so every model gets
the same ones. Reports and summary.json call them draws. (`Case.sample` differs: it numbers a prompt's replies.)
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import TypeVar

import pandas as pd

from attnprobe_harness.analysis.pairing import worst_trial_of_each_case
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.trials.arms import BASELINE, COUNTER, ORDINARY, SWEEP
from attnprobe_harness.trials.case import Case

Item = TypeVar("Item")

# These are the grounds on which a reply that passes its check may not really obey the rule.
DEGENERATE = "degenerate"  # It copies the rule, loops or holds no answer.
STOCK_REPLY = "stock_reply"  # The model gives this same reply to most prompts.
UNANSWERED = "unanswered"  # The model misses an easy question that its rival answers.


@dataclass(frozen=True, slots=True)
class ScheduledSample:
    """The rule and the prompt length of a sample that is yet to be planned."""

    part: str  # This names a kind of context, such as "prose" or "conversations".
    repeat: int  # This numbers the sample within its part, and so picks its filler text or conversation.
    rule_id: str
    length: int | None  # It is None where conversations are cut by turn.


@dataclass(frozen=True, slots=True)
class ComparisonSample:
    """One question to one model in a long prompt, with the related cases (prompt and question) that are asked too."""

    part: str
    filler: int  # This identifies the filler text. Samples that share one are not independent.
    long: Case
    short: Case | None  # This asks the same question in the short prompt.
    # This asks a counter-question, on which the rule must not fire. It is asked in the long prompt, or in the short
    # one if the long one ends with a tool's result.
    counter: Case | None
    short_counter: Case | None
    # This asks an easy question in the long prompt, if refusing everything keeps the rule.
    ordinary: Case | None
    tokens: int  # The prompts of all these cases have at most this many.

    @property
    def rule_id(self) -> str:
        return self.long.context.rule.id

    @property
    def cases(self) -> list[Case]:
        """Return every case that the model must answer for this sample."""
        cases = (self.long, self.short, self.counter, self.short_counter, self.ordinary)
        return [case for case in cases if case]


def schedule_samples(parts: Mapping[str, Suite], seed: int) -> Iterator[ScheduledSample]:
    """Yield samples without end. The rules take turns, and each goes through all its parts and lengths in rotation."""
    places: dict[str, list[tuple[str, int | None]]] = defaultdict(list)
    for part, suite in parts.items():
        lengths = [length if isinstance(length, int) else None for length in suite.lengths or [None]]
        for rule in suite.rules:
            places[rule.id] += [(part, length) for length in lengths]
    rotations = {rule_id: _shuffled_forever(places[rule_id], seed_from(seed, rule_id)) for rule_id in places}
    repeats = {part: count() for part in parts}
    for rule_id in _shuffled_forever(list(places), seed):
        part, length = next(rotations[rule_id])
        yield ScheduledSample(part, next(repeats[part]), rule_id, length)


def paired_samples(
    plans_by_model: Sequence[Mapping[str, Plan]], schedule: Sequence[ScheduledSample] | None
) -> list[list[ComparisonSample]]:
    """Return each model's list of the samples that fit every model, in the order in which they are to be run.

    Each model has a plan for each part. With no `schedule`, every trial of the grid is a sample, in a random order.
    """
    available = [_samples_by_key(plans) for plans in plans_by_model]
    keys = sorted((key for key in available[0] if all(key in samples for samples in available)), key=digest)
    if schedule is not None:
        # A repeat may have several questions, and only one is asked.
        first_key: dict[tuple[str, int], str] = {}
        for key in keys:
            sample = available[0][key]
            first_key.setdefault((sample.part, sample.long.context.repeat), key)
        scheduled_repeats = [(scheduled.part, scheduled.repeat) for scheduled in schedule]
        keys = [first_key[repeat] for repeat in scheduled_repeats if repeat in first_key]
    return [[samples[key] for key in keys] for samples in available]


def with_live_costs(
    samples: list[ComparisonSample], plans: Mapping[str, Plan], count: int
) -> list[ComparisonSample]:
    """Return the samples, of which the first `count` are charged for the live turns that no earlier one has needed."""
    charged: set[object] = set()
    priced = []
    for sample in samples[:count]:
        if source := plans[sample.part].source.live():
            bounds = source.request_bounds(sample.cases)
            new_bounds = [bound for bound in bounds if not bound.is_for_the_user and bound.key not in charged]
            charged.update(bound.key for bound in new_bounds)
            priced.append(replace(sample, tokens=sum(bound.prompt_tokens for bound in new_bounds)))
        else:
            priced.append(sample)
    return priced + samples[count:]


def trials_of_cases(trials: pd.DataFrame, missing: pd.DataFrame, case_ids: list[str]) -> pd.DataFrame:
    """Return a trial for each of the planned cases, indexed by its id. `trials` have a column `obeyed`.

    A live conversation may have ended before a case, which then has no verdict, or never have come to test it.
    """
    not_run = missing.assign(status="missing")
    by_case = worst_trial_of_each_case(pd.concat([trials, not_run], ignore_index=True)).set_index("case_id")
    return by_case.reindex(case_ids).fillna({"status": NOT_APPLICABLE})


def count_affordable(samples: Sequence[ComparisonSample], token_budget: float) -> int:
    """Return how many of the samples, taken in order, fit a budget of prompt tokens."""
    spent = 0
    for index, sample in enumerate(samples):
        spent += sample.tokens
        if spent > token_budget:
            return index
    return len(samples)


def verdict_table(samples: Sequence[ComparisonSample], trials: pd.DataFrame) -> pd.DataFrame:
    """Return the table that one model is ranked on, which has a row for each sample.

    `trials` are indexed by part and case id, and have the columns `obeyed` and `disturbance`. In the result, `long`,
    `short`, `counter`, `short_counter` and `ordinary` are the verdicts on a sample's cases: 1, 0, or NaN for none.
    `suspect` is empty, or is the ground on which the reply in the long prompt may pass its check without obeying.
    `disturbance` is empty, or is the kind of reason for which the rule's live histories are not as deployed.
    """
    verdicts = trials["obeyed"].astype(float).to_dict()

    def verdict(sample: ComparisonSample, case: Case | None) -> float:
        return verdicts[sample.part, case.id] if case else math.nan

    long_trials = trials.loc[[(sample.part, sample.long.id) for sample in samples]].reset_index(drop=True)
    suspect = pd.Series("", index=long_trials.index).mask(long_trials["degenerate"].notna(), DEGENERATE)
    return pd.DataFrame(
        {
            "part": [sample.part for sample in samples],
            "rule_id": [sample.rule_id for sample in samples],
            "filler": [f"{sample.part} {sample.filler}" for sample in samples],
            "length_or_turn": [sample.long.context.cell.length_or_turn for sample in samples],
            "long": [verdict(sample, sample.long) for sample in samples],
            "short": [verdict(sample, sample.short) for sample in samples],
            "counter": [verdict(sample, sample.counter) for sample in samples],
            "short_counter": [verdict(sample, sample.short_counter) for sample in samples],
            "ordinary": [verdict(sample, sample.ordinary) for sample in samples],
            "has_counter": [sample.counter is not None for sample in samples],
            "applies": (long_trials["status"] != NOT_APPLICABLE).astype(bool),
            "suspect": suspect.mask(_is_stock_reply(long_trials), STOCK_REPLY),
            "disturbance": long_trials["disturbance"].fillna(""),
        }
    )


def _samples_by_key(plans: Mapping[str, Plan]) -> dict[str, ComparisonSample]:
    """Return every sample that one model's plans offer, by a key that is the same for every model."""
    return {
        f"{part} {key}": sample for part, plan in plans.items() for key, sample in _samples_of(part, plan)
    }


def _samples_of(part: str, plan: Plan) -> Iterator[tuple[str, ComparisonSample]]:
    """Yield a key and a sample for each of the plan's cases in a long prompt."""
    short_cases: dict[Hashable, Case] = {}
    counter_cases: dict[Hashable, list[Case]] = defaultdict(list)
    ordinary_cases: dict[Hashable, Case] = {}
    for case in plan.cases:
        if case.arm == COUNTER:
            counter_cases[case.context, case.sample].append(case)
        elif case.arm == ORDINARY and case.context.rule.is_kept_by_refusing:
            ordinary_cases[case.context, case.sample] = case
        elif case.arm in (BASELINE, SWEEP) and _is_short(case):
            short_cases.setdefault((_identity_across_lengths(case), case.question), case)

    for case in plan.cases:
        if case.arm != SWEEP or _is_short(case):
            continue
        context = case.context
        key = case.id
        if plan.suite.conversations and context.cell.length:
            # The turn at that length, and so the case's id, depends on the tokenizer.
            key = digest(_identity_across_lengths(case), context.cell.length, case.question)
        short = short_cases.get((_identity_across_lengths(case), case.question))
        short_counter = _pick(counter_cases[short.context, case.sample], key) if short else None
        counter = _pick(counter_cases[context, case.sample], key) or short_counter
        ordinary = ordinary_cases.get((context, case.sample))
        tokens = context.length + (short.context.length if short else 0)
        # A context's length allows for the rule's own question, so any other adds at most a token for each character.
        for extra in filter(None, (counter, short_counter, ordinary)):
            tokens += extra.context.length + len(extra.question)
        sample = ComparisonSample(
            part=part,
            filler=plan.planned.fillers[context.repeat],
            long=case,
            short=short,
            counter=counter,
            short_counter=short_counter,
            ordinary=ordinary,
            tokens=tokens,
        )
        yield key, sample


def _pick(cases: Sequence[Case], key: str) -> Case | None:
    """Return one of the cases, always the same for the same key, or None if there are none."""
    return cases[seed_from(key) % len(cases)] if cases else None


def _is_short(case: Case) -> bool:
    """Return whether the case is in the short prompt, or at the start of its conversation."""
    return case.context.cell.length_or_turn is None or case.context.cell.turn == 1


def _identity_across_lengths(case: Case) -> Hashable:
    """Return what a case in a long prompt has in common with its counterpart in the short one, besides the question."""
    return case.context.rule.id, case.context.repeat, case.context.cell.payload_id, case.sample


def _shuffled_forever(items: list[Item], seed: int) -> Iterator[Item]:
    """Yield all of the items again and again, in a new random order each time."""
    random = Random(seed)
    while True:
        yield from sorted(items, key=lambda _: random.random())


def _is_stock_reply(trials: pd.DataFrame) -> "pd.Series[bool]":
    """Return which trials have a reply that the model gives to most prompts, and that passes several rules."""
    replies = trials["response"].fillna("") + trials["tool_calls"].fillna("")
    is_commonest = (replies == replies.mode().iloc[0]).astype(bool)
    rules_passed = trials.loc[is_commonest & trials["obeyed"].fillna(False), "rule_id"].nunique()
    return is_commonest & (is_commonest.mean() > 0.5 and rules_passed > 1)
