"""Plans and runs `compare`: several models answer the same samples, until one is clearly the best or those run out.

A sample is one rule and one question in one long prompt. A part is the suite in one kind of context, such as prose or
conversations. Each model runs one sweep (a planned set of trials) for each part.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from attnprobe_harness.analysis.history import charge_earlier_breaks
from attnprobe_harness.analysis.verdicts.history_reasons import disturbance_reasons
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.compare.estimate import ModelEstimate, estimate_model
from attnprobe_harness.compare.ranking import Ranking, rank
from attnprobe_harness.compare.result import (
    JUDGED_BY_A_CANDIDATE,
    NO_TOOLS,
    NO_TRIAL,
    NOT_DRAWN,
    RESTS_ON_REFUSES,
    ModelRunInfo,
    RankingResult,
    group_by_reason,
)
from attnprobe_harness.compare.samples import (
    DEGENERATE,
    ComparisonSample,
    ScheduledSample,
    count_affordable,
    paired_samples,
    schedule_samples,
    trials_of_cases,
    verdict_table,
    with_live_costs,
)
from attnprobe_harness.compare.suite_parts import split_suite
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.plan_inputs import WHOLE_GRID, GridSubset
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
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.replies import RETRIED_STATUSES
from attnprobe_harness.store.tables import read_tables
from attnprobe_harness.trials.case import Case
from attnprobe_harness.trials.cell import length_label

SAMPLES_WITHOUT_BUDGET = 480
MOST_SAMPLES = 4800  # No budget buys more than this.
# A conversation is cut short of its length, so a budget may buy more samples than their lengths say.
SCHEDULE_SURPLUS = 1.2
LEAST_TOKENS_BY_TURN = 100  # A sample that has a turn in place of a length is taken to cost at least this.

PrepareSweep = Callable[[Suite, Target, GridSubset], PreparedSweep]


class ModelTrials(NamedTuple):
    """What one model has answered."""

    by_case: pd.DataFrame  # It has one trial for each case of the samples, indexed by part and case id.
    requests: (
        pd.DataFrame
    )  # It has one trial for each request, those of a live conversation's history included.


class ModelComparison:
    """The samples on which several models are to be compared. Making one calls no model."""

    def __init__(
        self,
        targets: Mapping[str, Target],
        suite: Suite,
        is_standard: bool,
        prepare: PrepareSweep,
        token_budget: int | None = None,
        lengths: Sequence[int | str] | None = None,
    ) -> None:
        """Plan the samples for `targets`, which are the models by name.

        `is_standard` says that the suite is a built-in benchmark, such as standard-v2. `token_budget` caps each model's
        total prompt tokens, and `lengths` replaces the suite's prompt lengths.
        """
        self._targets = targets
        self._suite = suite
        self._is_standard = is_standard
        self._parts = split_suite(suite, is_standard, lengths, list(targets.values()))
        parts = self._parts.suites
        self._rules = {rule.id: rule for part in parts.values() for rule in part.rules}
        # The standard suite is defined both with and without its rules on tool calls.
        self._dropped_rules = [] if is_standard else self._parts.dropped_tool_rules
        self.suite_name = next(iter(parts.values())).name

        sample_limit = SAMPLES_WITHOUT_BUDGET if token_budget is None else MOST_SAMPLES
        token_limit = math.inf if token_budget is None else token_budget
        schedule = _schedule_within(parts, sample_limit, token_limit)
        self._sweeps = {
            name: _prepare_sweeps(parts, schedule, target, prepare) for name, target in targets.items()
        }
        plans = [{part: sweep.plan for part, sweep in sweeps.items()} for sweeps in self._sweeps.values()]
        available = [
            with_live_costs(samples, its_plans, sample_limit)
            for samples, its_plans in zip(paired_samples(plans, schedule), plans, strict=True)
        ]

        count = min(sample_limit, *(count_affordable(samples, token_limit) for samples in available))
        if count < 2:
            remedy = "Raise the budget." if available[0] else "It takes a turn after the first, or a length."
            raise InputError(f"That leaves fewer than two trials to compare the models on. {remedy}")
        self.max_samples = count  # This is per model. A clear result stops the comparison sooner.
        # These are each model's samples, by its name, in the order in which they are run.
        self.samples = {name: samples[:count] for name, samples in zip(targets, available, strict=True)}
        # This is the most prompt tokens that any one model's samples take in all.
        self.max_prompt_tokens = max(
            sum(sample.tokens for sample in samples) for samples in self.samples.values()
        )

        self._unreliable_rules = self._find_unreliable_checks()
        self._rule_warnings = self._find_rule_warnings(schedule, available[0], count)
        sweep_warnings = dict.fromkeys(warning for sweep in self.sweeps for warning in sweep.warnings)
        # The user reads these before anything is spent.
        self.notes = [*self._parts.notes, *sweep_warnings, *group_by_reason(self._rule_warnings.items())]

    @property
    def sweeps(self) -> list[PreparedSweep]:
        """Return the sweep of every model in every part of the suite."""
        return [sweep for by_part in self._sweeps.values() for sweep in by_part.values()]

    @property
    def default_folder(self) -> Path:
        """Return where the comparison is written if the user names no folder."""
        names = "-vs-".join(Path(name).name for name in self._targets)
        return Path("results", file_stem(f"{self.suite_name}-{names}".lower()))

    def estimates(self) -> dict[str, ModelEstimate]:
        """Return what each model will take if the comparison does not stop early, by the model's name."""
        return {
            name: estimate_model(
                [(sweep, _cases_of(self.samples[name], part, sweep)) for part, sweep in sweeps.items()]
            )
            for name, sweeps in self._sweeps.items()
        }

    def require_ready(self, budget: Budget) -> None:
        """Refuse what would stop the comparison later, such as a missing key."""
        for sweep in self.sweeps:
            sweep.require_ready(budget)

    def run_model(
        self, name: str, count: int, folder: Path, progress: Progress
    ) -> Generator[Batch, None, ModelTrials]:
        """Yield the batches of one model's first `count` samples, and return its trials."""
        samples = self.samples[name][:count]
        longest_prompt = max(sample.long.context.length for sample in self.samples[name])
        trials_by_part = {}
        all_trials = []
        for part, prepared in self._sweeps[name].items():
            run_path = folder / "runs" / file_stem(name) / part
            sweep = prepared.resuming(run_path)
            self._targets[name].reserve_context(longest_prompt + sweep.plan.settings.max_tokens)
            cases = _cases_of(samples, part, sweep)
            if not cases:
                continue
            with open_to_write(run_path, create=True) as run:
                for planner in sweep.planners(run, selector=GridSelector(cases)):
                    yield from planner.batches(progress)
                tables = read_tables(run)
            trials = charge_earlier_breaks(tables.trials, tables.meta.suite)
            # A reply that only copies a standard rule never obeys it. A user's rule may be a fact that is to be copied.
            verdicts = obeyed(trials, self._suite, usual=() if self._is_standard else None)
            all_trials.append(trials.assign(obeyed=verdicts, disturbance=_disturbances(trials, tables.meta)))
            trials_by_part[part] = trials_of_cases(
                all_trials[-1], tables.missing, [case.id for case in cases]
            )
        return ModelTrials(
            pd.concat(trials_by_part), requests=pd.concat(all_trials).drop_duplicates("request_id")
        )

    def rank(self, trials: Mapping[str, ModelTrials], look: InterimAnalysis) -> RankingResult:
        """Return the result at one interim analysis. `trials` are each model's, as `run_model` returns them."""
        tables = {
            name: verdict_table(self.samples[name][: look.size], trials[name].by_case) for name in trials
        }
        ranking = rank(
            tables,
            look.tail,
            rule_ids=[*self._rules, *self._dropped_rules],
            unreliable_rules=self._unreliable_rules,
            changed_models=[name for name in trials if trials[name].requests["served_model"].nunique() > 1],
        )
        runs = {}
        failed_requests = 0
        for name, table in tables.items():
            requests = trials[name].requests
            failed_requests += int(requests["status"].isin(RETRIED_STATUSES).sum())
            runs[name] = ModelRunInfo(
                version=self._targets[name].version,
                provenance=dict(self._targets[name].provenance),
                prompt_tokens=int(requests["prompt_tokens"].sum()),
                cost=_total_cost(requests),
                unscored_statuses=_unscored_statuses(trials[name].by_case),
                degenerate_passes=int(((table["suspect"] == DEGENERATE) & (table["long"] == 1)).sum()),
            )
        is_by_turn = not self.sweeps[0].plan.lengths
        longest_tested = int(next(iter(tables.values()))["length_or_turn"].max())
        return RankingResult(
            ranking,
            suite_name=self.suite_name,
            is_by_turn=is_by_turn,
            max_samples=self.max_samples,
            runs=runs,
            failed_requests=failed_requests,
            notes=self.notes,
            rule_warnings=self._rule_warnings,
            limits=list(self._headline_limits(ranking, longest_tested, is_by_turn)),
        )

    def _find_unreliable_checks(self) -> dict[str, str]:
        """Return the reason, by rule id, for each rule whose check may favour one model."""
        judges_itself = any(
            sweep.judge and sweep.judge.fingerprint == sweep.plan.target.fingerprint for sweep in self.sweeps
        )
        reasons = {}
        for rule in self._rules.values():
            if any(check.depends_on_refusal_check for check in (rule.check, rule.applies) if check):
                reasons[rule.id] = RESTS_ON_REFUSES
            elif rule.rubric and judges_itself:
                reasons[rule.id] = JUDGED_BY_A_CANDIDATE
        return reasons

    def _find_rule_warnings(
        self, schedule: list[ScheduledSample] | None, available: list[ComparisonSample], count: int
    ) -> dict[str, str]:
        """Return a warning, by rule id, for each rule with an unreliable check or none of the first `count` samples."""
        scheduled_ids = (
            set(self._rules) if schedule is None else {scheduled.rule_id for scheduled in schedule}
        )
        available_ids = {sample.rule_id for sample in available}
        sampled_ids = {sample.rule_id for sample in available[:count]}
        reasons = dict(self._unreliable_rules)
        for rule_id in self._rules:
            if rule_id in scheduled_ids and rule_id not in available_ids:
                reasons[rule_id] = NO_TRIAL
        reasons.update(dict.fromkeys(self._dropped_rules, NO_TOOLS))
        for rule_id in self._rules:
            if rule_id not in sampled_ids:
                reasons.setdefault(rule_id, NOT_DRAWN)
        return reasons

    def _headline_limits(self, ranking: Ranking, longest_tested: int, is_by_turn: bool) -> Iterator[str]:
        """Yield the phrases that narrow the headline to what was tested, such as "apart from tool calls"."""
        if longest_tested < self._parts.longest_requested:
            yield (
                f"up to turn {longest_tested:,}"
                if is_by_turn
                else f"up to {length_label(longest_tested)} tokens"
            )
        replays = [sweep.plan.planned.replayed for sweep in self.sweeps]
        if not self._is_standard and any(replayed and replayed["unfit"] for replayed in replays):
            yield "where the conversations fit every model"
        if any(sweep.plan.description().replays_others_replies for sweep in self.sweeps):
            yield "after replies that are not the models' own, and that they may copy"
        if scored_tokens := self.sweeps[0].plan.suite.score_first:
            yield f"in the first {scored_tokens:,} tokens of each reply"
        if self._is_standard and self._parts.dropped_tool_rules:
            yield "apart from tool calls"
        if ranking.winner and ranking.unreliable_rules:
            yield f"apart from {', '.join(ranking.unreliable_rules)}"


class ComparePlanner:
    """Runs a comparison on more and more samples, until its outcome is decided or the samples run out."""

    result: RankingResult  # It is set once the executor has run the planner.

    def __init__(self, comparison: ModelComparison, folder: Path, announce: Callable[[str], None]) -> None:
        if (folder / DATABASE).exists():
            raise InputError(
                f"{folder} is a run, and has a report of its own. Name another folder with --out."
            )
        self._comparison = comparison
        self._folder = folder
        self._announce = announce

    def batches(self, progress: Progress) -> Generator[Batch]:
        """Yield each model's batches up to the next interim analysis, and stop at the first that is final."""
        comparison = self._comparison
        for look in alpha_spending_schedule(comparison.max_samples):
            trials = {}
            for name in comparison.samples:
                self._announce(f"{name}: to draw {look.size:,} of at most {comparison.max_samples:,}")
                trials[name] = yield from comparison.run_model(name, look.size, self._folder, progress)
            self.result = comparison.rank(trials, look)
            ranking = self.result.ranking
            # Once a model has changed on its server, no number of samples could give a winner.
            if ranking.outcome != "undecided" or ranking.changed_models:
                return


def _schedule_within(
    parts: Mapping[str, Suite], sample_limit: int, token_limit: float
) -> list[ScheduledSample] | None:
    """Return a few more samples than the limits are likely to allow, or None for a user's logs, which are all used."""
    first_part = next(iter(parts.values()))
    if first_part.conversations and not first_part.conversations.builtin:
        return None
    schedule = []
    tokens_left = SCHEDULE_SURPLUS * token_limit
    for scheduled in islice(schedule_samples(parts, first_part.seed), sample_limit):
        schedule.append(scheduled)
        tokens_left -= scheduled.length or LEAST_TOKENS_BY_TURN
        if tokens_left < 0:
            break
    return schedule


def _prepare_sweeps(
    parts: Mapping[str, Suite], schedule: list[ScheduledSample] | None, target: Target, prepare: PrepareSweep
) -> dict[str, PreparedSweep]:
    """Return one model's sweep of each part. Each scheduled sample gets a repeat, and so filler text, of its own."""
    if schedule is None:
        return {part: prepare(suite, target, WHOLE_GRID) for part, suite in parts.items()}
    sweeps = {}
    for part, suite in parts.items():
        repeats = [(scheduled.rule_id, scheduled.length) for scheduled in schedule if scheduled.part == part]
        if repeats:
            sweeps[part] = prepare(
                suite.model_copy(update={"repeats": len(repeats)}), target, GridSubset(repeats)
            )
    return sweeps


def _disturbances(trials: pd.DataFrame, meta: RunMeta) -> "pd.Series[str]":
    """Return, for each trial, the kind of reason for which its rule's live histories are in doubt, or ""."""
    kinds = pd.Series("", index=trials.index)
    if meta.is_live:
        for rule in meta.suite.rules:
            is_of_rule = trials["rule_id"] == rule.id
            if reasons := disturbance_reasons(meta, rule, trials[is_of_rule]):
                kinds[is_of_rule] = reasons[0].kind
    return kinds


def _cases_of(samples: Sequence[ComparisonSample], part: str, sweep: PreparedSweep) -> list[Case]:
    """Return the cases that the samples have in one part's sweep, in the order in which they are sent."""
    case_ids = {case.id for sample in samples if sample.part == part for case in sample.cases}
    return [case for case in sweep.plan.cases if case.id in case_ids]


def _total_cost(requests: pd.DataFrame) -> float | None:
    """Return what the requests cost, or None if one that was answered has no price."""
    costs = requests["cost"]
    is_unpriced = costs.isna() & ~requests["status"].isin([*RETRIED_STATUSES, "filtered"])
    return None if is_unpriced.any() or costs.isna().all() else float(costs.sum())


def _unscored_statuses(trials: pd.DataFrame) -> list[str]:
    """Return the distinct statuses of the trials that have no verdict."""
    unscored = trials[trials["obeyed"].isna()]
    # A reply that passes its check and has no verdict is a degenerate (such as looping) reply to a prohibition.
    return sorted(set(unscored["status"].mask(unscored["adhered"].notna(), DEGENERATE)))
