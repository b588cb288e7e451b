"""`compare`: runs several models on the same draws, until one is clearly the best or the draws run out."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.compare.draw_table import DEGENERATE, draw_table
from attnprobe_harness.compare.draws import Slot, affordable, paired_draws, schedule
from attnprobe_harness.compare.parts import parts_of
from attnprobe_harness.compare.ranked import Ranked
from attnprobe_harness.compare.ranking import Ranking, rank
from attnprobe_harness.compare.ranking_text import (
    JUDGED_BY_A_CANDIDATE,
    NO_TOOLS,
    NO_TRIAL,
    NOT_DRAWN,
    RESTS_ON_REFUSES,
    by_reason,
)
from attnprobe_harness.config.suite import Rule, Suite
from attnprobe_harness.contexts.slots import WHOLE_GRID, GridSubset
from attnprobe_harness.errors import InputError
from attnprobe_harness.report.labels import file_stem
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.case_selection import GridSelector
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.runs.prepared import PreparedSweep
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.outcome import obeyed
from attnprobe_harness.stats.alpha_spending import InterimAnalysis, alpha_spending_schedule
from attnprobe_harness.store.folder import DATABASE
from attnprobe_harness.store.merge import open_to_write
from attnprobe_harness.store.replies import RETRIED_STATUSES
from attnprobe_harness.store.tables import read_tables
from attnprobe_harness.trials.cell import length_label

DRAWS, MOST_DRAWS = 480, 4800  # with no budget, and with any
# A conversation is cut short of its length, so a budget may buy more draws than their lengths say.
SPARE = 1.2
LEAST_BY_TURN = 100  # tokens of a draw, where it has a turn in place of a length

PrepareSweep = Callable[[Suite, Target, GridSubset], PreparedSweep]


class ModelComparison:
    """The trials on which several models are to be compared. Making one calls no model."""

    def __init__(
        self,
        targets: Mapping[str, Target],
        suite: Suite,
        is_standard: bool,
        prepare: PrepareSweep,
        tokens: int | None = None,
        lengths: Sequence[int | str] | None = None,
    ) -> None:
        """`tokens` is the most that the prompts of one model may have in all."""
        self._targets = targets
        self._suite = suite
        self._is_standard = is_standard
        self._fitted = parts_of(suite, is_standard, lengths, list(targets.values()))
        parts, self.notes = self._fitted.suites, self._fitted.notes
        cap, budget = (DRAWS, math.inf) if tokens is None else (MOST_DRAWS, tokens)
        first = next(iter(parts.values()))
        self.suite_name, logs = first.name, first.conversations and not first.conversations.builtin
        slots = None if logs else list(_within(islice(schedule(parts, first.seed), cap), budget))
        self._sweeps = {
            name: dict(_sweeps(parts, slots, target, prepare)) for name, target in self._targets.items()
        }
        plans = [{part: sweep.plan for part, sweep in own.items()} for own in self._sweeps.values()]
        draws = paired_draws(plans, slots)
        if (most := min(cap, *(affordable(own, budget) for own in draws))) < 2:
            remedy = "Raise the budget." if draws[0] else "It takes a turn after the first, or a length."
            raise InputError(f"That leaves fewer than two trials to compare the models on. {remedy}")
        self.drawn = {name: own[:most] for name, own in zip(self._targets, draws, strict=True)}
        self.notes += dict.fromkeys(note for sweep in self.sweeps for note in sweep.warnings)
        rules = {rule.id: rule for part in parts.values() for rule in part.rules}
        # The standard suite is defined both with and without its rules on tool calls.
        left_out = [] if self._is_standard else self._fitted.left_out
        self._rule_ids = [*rules, *left_out]
        self._unreliable = dict(self._unreliable_checks(rules.values()))
        scheduled = rules if slots is None else {slot.rule_id for slot in slots}
        offered = {draw.long.context.rule.id for draw in draws[0]}
        self._doubts = {
            **self._unreliable,
            **{rule_id: NO_TRIAL for rule_id in rules if rule_id in scheduled and rule_id not in offered},
            **dict.fromkeys(left_out, NO_TOOLS),
        }
        drawn = {draw.long.context.rule.id for draw in draws[0][:most]}
        self._doubts |= {name: NOT_DRAWN for name in rules if name not in drawn and name not in self._doubts}
        self.notes += by_reason(self._doubts.items())  # They are read before anything is spent.
        self.draws, self.tokens = most, max(sum(draw.tokens for draw in own) for own in self.drawn.values())

    def _unreliable_checks(self, rules: Iterable[Rule]) -> Iterator[tuple[str, str]]:
        """Yield the rules whose checks may favour one model, each with the reason."""
        judges_itself = any(s.judge and s.judge.fingerprint == s.plan.target.fingerprint for s in self.sweeps)
        for rule in rules:
            if any(check.rests_on_refuses for check in (rule.check, rule.applies) if check):
                yield rule.id, RESTS_ON_REFUSES
            elif rule.rubric and judges_itself:
                yield rule.id, JUDGED_BY_A_CANDIDATE

    @property
    def sweeps(self) -> list[PreparedSweep]:
        return [sweep for own in self._sweeps.values() for sweep in own.values()]

    @property
    def default_folder(self) -> Path:
        names = "-vs-".join(Path(name).name for name in self._targets)
        return Path("results", file_stem(f"{self.suite_name}-{names}".lower()))

    def require_ready(self, budget: Budget) -> None:
        """Refuse what would stop the comparison later, such as a missing key."""
        for sweep in self.sweeps:
            sweep.require_ready(budget)

    def rank(self, trials: Mapping[str, pd.DataFrame], look: InterimAnalysis) -> tuple[Ranked, bool]:
        """Return the ranking on each model's trials so far, and whether more draws could not change it."""
        tables = {name: draw_table(self.drawn[name][: look.size], own) for name, own in trials.items()}
        mixed = [name for name, own in trials.items() if own["served_model"].nunique() > 1]
        ranking = rank(tables, look.tail, self._rule_ids, self._unreliable, mixed)
        requests = {name: own.drop_duplicates("request_id") for name, own in trials.items()}
        by_turn, any_table = not self.sweeps[0].plan.lengths, next(iter(tables.values()))
        ranked = Ranked(
            ranking,
            suite=self.suite_name,
            by_turn=by_turn,
            most_draws=self.draws,
            versions={name: target.version for name, target in self._targets.items()},
            provenance={name: dict(target.provenance) for name, target in self._targets.items()},
            tokens={name: int(own["prompt_tokens"].sum()) for name, own in requests.items()},
            statuses={name: _unscored_statuses(own) for name, own in trials.items()},
            degenerate={
                name: int(((own["suspect"] == DEGENERATE) & (own["long"] == 1)).sum())
                for name, own in tables.items()
            },
            errors=sum(int(own["status"].isin(RETRIED_STATUSES).sum()) for own in requests.values()),
            notes=self.notes,
            doubts=self._doubts,
            limits=list(self._limits(ranking, int(any_table["extent"].max()), by_turn)),
        )
        return ranked, ranking.outcome != "undecided" or bool(mixed)

    def _limits(self, ranking: Ranking, reached: int, by_turn: bool) -> Iterator[str]:
        """Yield the phrases that narrow the headline to what was tested."""
        if reached < self._fitted.longest:
            yield f"up to turn {reached:,}" if by_turn else f"up to {length_label(reached)} tokens"
        replays = (sweep.plan.planned.replayed for sweep in self.sweeps)
        if not self._is_standard and any(replayed and replayed["unfit"] for replayed in replays):
            yield "where the conversations fit every model"
        if first := self.sweeps[0].plan.suite.score_first:
            yield f"in the first {first:,} tokens of each reply"
        if self._is_standard and self._fitted.left_out:
            yield "apart from tool calls"
        if ranking.winner and ranking.unreliable:
            yield f"apart from {', '.join(ranking.unreliable)}"

    def ask(
        self, name: str, count: int, folder: Path, progress: Progress
    ) -> Generator[Batch, None, pd.DataFrame]:
        """Yield the batches of one model's first `count` draws, and return its trials by part and case."""
        draws, found = self.drawn[name][:count], {}
        self._targets[name].reserve_context(max(draw.tokens for draw in self.drawn[name]))
        for part, planned in self._sweeps[name].items():
            own = folder / "runs" / file_stem(name) / part
            sweep = planned.resuming(own)
            wanted = {case.id for draw in draws if draw.part == part for case in draw.cases}
            if cases := [case for case in sweep.plan.cases if case.id in wanted]:
                with open_to_write(own, create=True) as run:
                    for planner in sweep.planners(run, selector=GridSelector(cases)):
                        yield from planner.batches(progress)
                    # The folder may hold more, from a call with a larger budget.
                    found[part] = (
                        read_tables(run).trials.set_index("case_id").loc[[case.id for case in cases]]
                    )
        trials = pd.concat(found)
        # No standard rule is obeyed by copying it, however usual that is. A user's rule may be a fact to copy.
        return trials.assign(obeyed=obeyed(trials, self._suite, usual=() if self._is_standard else None))


class ComparePlanner:
    """Runs a comparison on more and more draws, until one model is clearly the best or the draws run out."""

    ranked: Ranked  # It is set once the executor has run the planner.

    def __init__(self, comparison: ModelComparison, folder: Path, announce: Callable[[str], None]) -> None:
        if (folder / DATABASE).exists():
            raise InputError(
                f"{folder} is a run, and has a report of its own. Name another folder with --out."
            )
        self._comparison = comparison
        self._folder = folder
        self._announce = announce

    def batches(self, progress: Progress) -> Generator[Batch]:
        comparison = self._comparison
        for look in alpha_spending_schedule(comparison.draws):
            trials = {}
            for name in comparison.drawn:
                self._announce(f"{name}: to draw {look.size:,} of at most {comparison.draws:,}")
                trials[name] = yield from comparison.ask(name, look.size, self._folder, progress)
            self.ranked, is_final = comparison.rank(trials, look)
            if is_final:
                return


def _within(slots: Iterator[Slot], tokens: float) -> Iterator[Slot]:
    left = SPARE * tokens
    for slot in slots:
        yield slot
        if (left := left - (slot.length or LEAST_BY_TURN)) < 0:
            return


def _sweeps(
    parts: Mapping[str, Suite], slots: list[Slot] | None, target: Target, prepare: PrepareSweep
) -> Iterator[tuple[str, PreparedSweep]]:
    """Each draw has a filler or a built-in chat of its own. A user's logs are as many as they are."""
    for name, suite in parts.items():
        drawn = [(slot.rule_id, slot.length) for slot in slots or () if slot.part == name]
        if slots is None:
            yield name, prepare(suite, target, WHOLE_GRID)
        elif drawn:
            own = suite.model_copy(update={"repeats": len(drawn)})
            yield name, prepare(own, target, GridSubset(drawn))


def _unscored_statuses(trials: pd.DataFrame) -> list[str]:
    unscored = trials[trials["obeyed"].isna()]
    # A reply that passes its check and has no verdict is a degenerate one, under a prohibition.
    return sorted(set(unscored["status"].mask(unscored["adhered"].notna(), DEGENERATE)))
