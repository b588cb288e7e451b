"""The trials on which models are compared: a seeded sample of the grid, which is the same for every model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import TypeVar

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.trials.arms.core import BASELINE, COUNTER, ORDINARY, SWEEP
from attnprobe_harness.trials.case import Case

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Slot:
    """What one repeat of a part is for. A part is a suite: the rules in one kind of context."""

    part: str
    repeat: int
    rule_id: str
    length: int | None  # None where conversations are cut by turn


@dataclass(frozen=True, slots=True)
class Draw:
    """One question to one model, in the long prompt and in the short one."""

    part: str
    filler: int  # draws that share it are not independent
    long: Case
    short: Case | None
    counter: (
        Case | None
    )  # in the long prompt, or in the short one where the long one ends with a tool's result
    short_counter: Case | None
    ordinary: Case | None  # It is asked in the long prompt, where refusing everything would keep the rule.
    tokens: int  # of their prompts, at most

    @property
    def cases(self) -> list[Case]:
        asked = (self.long, self.short, self.counter, self.short_counter, self.ordinary)
        return [case for case in asked if case]


def schedule(parts: Mapping[str, Suite], seed: int) -> Iterator[Slot]:
    """Endless. The rules take turns, and each goes through all of its parts and lengths before it repeats one."""
    places: dict[str, list[tuple[str, int | None]]] = defaultdict(list)
    for name, suite in parts.items():
        for rule in suite.rules:
            places[rule.id] += [(name, n if isinstance(n, int) else None) for n in suite.lengths or [None]]
    turns = {rule_id: _shuffled_rounds(own, seed_from(seed, rule_id)) for rule_id, own in places.items()}
    repeats = {name: count() for name in parts}
    for rule_id in _shuffled_rounds(list(places), seed):
        part, length = next(turns[rule_id])
        yield Slot(part, next(repeats[part]), rule_id, length)


def paired_draws(plans: Sequence[Mapping[str, Plan]], slots: Sequence[Slot] | None) -> list[list[Draw]]:
    """For each model, in the order of running. With no `slots`, every trial of the grid in a random order."""
    offers = [dict(draw for name, plan in own.items() for draw in _draws(name, plan)) for own in plans]
    shared = sorted((key for key in offers[0] if all(key in other for other in offers)), key=digest)
    if slots is not None:
        first: dict[tuple[str, int], str] = {}
        for key in shared:
            first.setdefault((offers[0][key].part, offers[0][key].long.context.repeat), key)
        shared = [first[slot.part, slot.repeat] for slot in slots if (slot.part, slot.repeat) in first]
    return [[offer[key] for key in shared] for offer in offers]


def affordable(draws: Sequence[Draw], tokens: float) -> int:
    """How many of them, from the first."""
    for taken, draw in enumerate(draws):
        if (tokens := tokens - draw.tokens) < 0:
            return taken
    return len(draws)


def _draws(part: str, plan: Plan) -> Iterator[tuple[str, Draw]]:
    shorts: dict[Hashable, Case] = {}
    counters: dict[Hashable, list[Case]] = defaultdict(list)
    ordinaries: dict[Hashable, Case] = {}
    for case in plan.cases:
        if case.arm == COUNTER:
            counters[case.context, case.sample].append(case)
        elif case.arm == ORDINARY and case.context.rule.is_kept_by_refusing:
            ordinaries[case.context, case.sample] = case
        elif case.arm in (BASELINE, SWEEP) and is_reference(case):
            shorts.setdefault((_prompt_of(case), case.question), case)
    for case in plan.cases:
        if case.arm != SWEEP or is_reference(case):
            continue
        context, key = case.context, case.id
        if plan.suite.conversations and context.cell.length:
            # The turn at that length depends on the tokenizer.
            key = digest(_prompt_of(case), context.cell.length, case.question)
        short = shorts.get((_prompt_of(case), case.question))
        short_counter = short and _pick(counters[short.context, case.sample], key)
        counter = _pick(counters[context, case.sample], key) or short_counter
        ordinary = ordinaries.get((context, case.sample))
        tokens = sum(one.context.length for one in (case, short) if one)
        tokens += sum(
            one.context.length + len(one.question) for one in (counter, short_counter, ordinary) if one
        )
        filler = plan.planned.fillers[context.repeat]
        yield f"{part} {key}", Draw(part, filler, case, short, counter, short_counter, ordinary, tokens)


def _pick(cases: Sequence[Case], key: str) -> Case | None:
    return cases[seed_from(key) % len(cases)] if cases else None


def is_reference(case: Case) -> bool:
    """Whether it is in the short prompt, or at the start of its conversation."""
    return case.context.cell.length_or_turn is None or case.context.cell.turn == 1


def _prompt_of(case: Case) -> Hashable:
    return case.context.rule.id, case.context.repeat, case.context.cell.payload_id, case.sample


def _shuffled_rounds(items: list[Item], seed: int) -> Iterator[Item]:
    random = Random(seed)
    while True:
        yield from sorted(items, key=lambda _: random.random())
