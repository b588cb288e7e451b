"""`compare`: runs several models on the same draws, until one is clearly the best or the draws run out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from attnprobe.api.sweep import Sweep, prepare
from attnprobe.api.targets import PathLike, find_target
from attnprobe.catalog import find_suite
from attnprobe.parts import is_standard, parts_of
from attnprobe_harness.analysis.ranking import COLUMNS, rank
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.report.ranked import Ranked
from attnprobe_harness.report.words.labels import file_stem
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.planning.draws import Draw, Slot, affordable, paired_draws, schedule
from attnprobe_harness.runs.planning.planner import GridPlanner
from attnprobe_harness.runs.planning.slots import WHOLE_GRID, Slots
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.spec.suite import Suite, SuiteSource
from attnprobe_harness.stats.looks import looks
from attnprobe_harness.store.folder import DATABASE
from attnprobe_harness.store.replies import RETRIED

DRAWS, MOST_DRAWS = 480, 4800  # with no budget, and with any
# A conversation is cut short of its length, so a budget may buy more draws than their lengths say.
SPARE = 1.2
LEAST_BY_TURN = 100  # tokens of a draw, where it has a turn in place of a length


class Contest:
    def __init__(
        self,
        candidates: Sequence[Any],
        suite: SuiteSource,
        tokens: int | None = None,
        lengths: Sequence[int | str] | None = None,
        models: PathLike | None = None,
        judge: Any = None,
    ) -> None:
        """`tokens` is the most that the prompts of one model may have in all."""
        self._targets = _targets(candidates, models)
        spec = find_suite(suite)
        parts, self.notes = parts_of(spec, lengths, list(self._targets.values()))
        # No wording of its rules answers a question. A user's rule may be a fact, which is right to copy.
        self._recital_breaks = is_standard(spec)
        cap, budget = (DRAWS, math.inf) if tokens is None else (MOST_DRAWS, tokens)
        first = next(iter(parts.values()))
        self.suite_name, logs = first.name, first.conversations and not first.conversations.builtin
        slots = None if logs else list(_within(islice(schedule(parts, first.seed), cap), budget))
        self._sweeps = {
            name: dict(_sweeps(parts, slots, target, models, judge)) for name, target in self._targets.items()
        }
        plans = [{part: sweep.plan for part, sweep in own.items()} for own in self._sweeps.values()]
        draws = paired_draws(plans, slots)
        if (most := min(cap, *(affordable(own, budget) for own in draws))) < 2:
            remedy = "Raise the budget." if draws[0] else "It takes a turn after the first, or a length."
            raise InputError(f"That leaves fewer than two trials to compare the models on. {remedy}")
        self.drawn = {name: own[:most] for name, own in zip(self._targets, draws, strict=True)}
        self.notes += dict.fromkeys(
            note for own in self._sweeps.values() for s in own.values() for note in s.warnings
        )
        drawn = {draw.long.context.rule.id for draw in draws[0][:most]}
        if undrawn := [rule.id for part in parts.values() for rule in part.rules if rule.id not in drawn]:
            self.notes.append(
                f"These rules have no trial, and so no part in the scores: {', '.join(dict.fromkeys(undrawn))}."
            )
        self.draws, self.tokens = most, max(sum(draw.tokens for draw in own) for own in self.drawn.values())

    @property
    def default_folder(self) -> Path:
        names = "-vs-".join(Path(name).name for name in self._targets)
        return Path("results", file_stem(f"{self.suite_name}-{names}".lower()))

    def run(
        self,
        folder: Path,
        budget: Budget,
        visible: bool = True,
        announce: Callable[[str], None] = lambda _: None,
    ) -> Ranked:
        if (folder / DATABASE).exists():
            raise InputError(
                f"{folder} is a run, and has a report of its own. Name another folder with --out."
            )
        for target in self._targets.values():
            budget.require_price(target)
            target.check_ready()
        for look in looks(self.draws):
            trials, tables = {}, {}
            for name, draws in self.drawn.items():
                announce(f"{name}: to draw {look.size:,} of at most {self.draws:,}")
                trials[name] = self._ask(name, draws[: look.size], folder, budget, visible)
                tables[name] = _outcomes(draws[: look.size], trials[name], self._recital_breaks)
            if (ranking := rank(tables, look.tail)).outcome != "undecided":
                break
        requests = {name: own.drop_duplicates("request_id") for name, own in trials.items()}
        any_plan = next(iter(next(iter(self._sweeps.values())).values())).plan
        return Ranked(
            ranking,
            suite=self.suite_name,
            by_turn=not any_plan.lengths,
            most_draws=self.draws,
            versions={name: target.version for name, target in self._targets.items()},
            provenance={name: dict(target.provenance) for name, target in self._targets.items()},
            tokens={name: int(own["prompt_tokens"].sum()) for name, own in requests.items()},
            statuses={
                name: sorted(set(own["status"][own["adhered"].isna()])) for name, own in trials.items()
            },
            recitals={name: int((own["recital"] & (own["long"] == 1)).sum()) for name, own in tables.items()},
            errors=sum(int(own["status"].isin(RETRIED).sum()) for own in requests.values()),
            notes=self.notes,
        )

    def _ask(self, name: str, draws: list[Draw], folder: Path, budget: Budget, visible: bool) -> pd.DataFrame:
        """One model is loaded at a time. Its trials are returned by part and case."""
        target, found = self._targets[name], {}
        target.expect(max(draw.tokens for draw in self.drawn[name]))
        with closing(target.backend):
            for part, planned in self._sweeps[name].items():
                own = folder / "runs" / file_stem(name) / part
                sweep = planned.resuming(own)
                wanted = {case.id for draw in draws if draw.part == part for case in draw.cases}
                if cases := [case for case in sweep.plan.cases if case.id in wanted]:
                    tables = sweep.run(own, Progress(), budget, visible, planner=GridPlanner(cases))
                    # The folder may hold more, from a call with a larger budget.
                    found[part] = tables.trials.set_index("case_id").loc[[case.id for case in cases]]
        return pd.concat(found)


def _targets(candidates: Sequence[Any], models: PathLike | None) -> dict[str, Target]:
    if isinstance(candidates, str | Mapping) or len(candidates) < 2:
        raise InputError("Name at least two models to compare, as in -m A -m B.")
    targets: dict[str, Target] = {}
    for candidate in candidates:
        target = find_target(candidate, models)
        if target.entry.logged:
            raise InputError("Logged replies cannot be asked a question, so they cannot be compared.")
        if target.name in targets and isinstance(candidate, str):
            raise InputError(f"{target.name} is named twice. Keep one.")
        name = f"{target.name} ({len(targets) + 1})" if target.name in targets else target.name
        targets[name] = replace(target, name=name)
    return targets


def _within(slots: Iterator[Slot], tokens: float) -> Iterator[Slot]:
    left = SPARE * tokens
    for slot in slots:
        yield slot
        if (left := left - (slot.length or LEAST_BY_TURN)) < 0:
            return


def _sweeps(
    parts: Mapping[str, Suite], slots: list[Slot] | None, target: Target, models: PathLike | None, judge: Any
) -> Iterator[tuple[str, Sweep]]:
    """Each draw has a filler or a built-in chat of its own. A user's logs are as many as they are."""
    for name, suite in parts.items():
        drawn = [(slot.rule_id, slot.length) for slot in slots or () if slot.part == name]
        if slots is None:
            yield name, prepare(suite, target, models, judge, skip_unfit=True, slots=WHOLE_GRID)
        elif drawn:
            own = suite.model_copy(update={"repeats": len(drawn)})
            yield name, prepare(own, target, models, judge, skip_unfit=True, slots=Slots(drawn))


def _outcomes(draws: list[Draw], trials: pd.DataFrame, recital_breaks: bool) -> pd.DataFrame:
    copied = trials[["recited", "quoted"]].eq(1).any(axis=1)
    adhered = trials["adhered"].astype(float).mask(copied & recital_breaks, 0.0)
    verdicts, recitals = adhered.to_dict(), copied.to_dict()
    rows = [
        (
            draw.part,
            draw.long.context.rule.id,
            f"{draw.part} {draw.filler}",
            draw.long.context.cell.extent,
            *(
                verdicts[draw.part, case.id] if case else math.nan
                for case in (draw.long, draw.short, draw.counter, draw.short_counter)
            ),
            draw.counter is not None,
            recitals[draw.part, draw.long.id],
        )
        for draw in draws
    ]
    return pd.DataFrame(rows, columns=[*COLUMNS, "recital"])
