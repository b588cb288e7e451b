"""Runs the history tests as a small sweep in a run folder of its own, which reuses the replies of the explained run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.plan_inputs import GridSubset
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.history.comparison import case_outcomes, compare
from attnprobe_harness.explain.history.conclusions import conclude_carrier, conclude_slip
from attnprobe_harness.explain.history.design import HistoryDesign, design_history_tests
from attnprobe_harness.explain.history.results import CarrierTest, HistoryTests, SlipTest, to_stored
from attnprobe_harness.explain.history.slips import choose_slips
from attnprobe_harness.runs.case_selection import GridSelector
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.runs.judging import JudgePlanner
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.sweep import SweepPlanner
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder, open_run
from attnprobe_harness.store.shards import holds_run
from attnprobe_harness.store.tables import RunTables, read_tables
from attnprobe_harness.store.trials import add_history_tests, answered_cases, holds_model
from attnprobe_harness.trials.arms import (
    HISTORY_TEST_ARMS,
    SLIP,
    SWEEP,
    WITHOUT_BOTH,
    WITHOUT_REPLIES,
    WITHOUT_RULE,
)
from attnprobe_harness.trials.case import Case

HISTORY_FOLDER = "history"  # The tests' trials are in this subfolder of the run.


@dataclass(frozen=True, slots=True)
class HistoryCost:
    """What the history tests that have not run yet will take."""

    pending_trials: int
    stored_trials: int
    prompt_tokens: int  # This estimate counts a conversation once, since its turns share a cache.
    reply_tokens: int  # This is an upper bound.
    other_models: list[str]  # These are the names of any judge and simulated user, which are asked too.


class HistoryTestRunner:
    """Plans the history tests of some rules of a live run, runs them, and stores their results in that run."""

    def __init__(
        self,
        run: RunFolder,
        suite: Suite,
        rules: Sequence[Rule],
        target: Target,
        *,
        user: Target | None,
        judge: Target | None,
    ) -> None:
        """Plan the tests, or raise InputError if the run's conversations cannot be held again."""
        self._run = run
        self._tables = tables = read_tables(run)
        self._scorer = Scorer(suite)
        self._judge = judge
        self._other_models = [model.name for model in (user, judge) if model]

        outcomes = case_outcomes(tables, tables.usual_defects)
        swept = {
            rule.id: outcomes[(outcomes["rule_id"] == rule.id) & (outcomes["arm"] == SWEEP)] for rule in rules
        }
        repeats = range(len(tables.meta.fillers))
        slips = {rule.id: choose_slips(run, tables, self._scorer, rule, repeats) for rule in rules}
        subset = GridSubset(
            # Every rule is laid out, so that the plan can be checked against the whole run.
            only={(rule.id, repeat) for rule in suite.rules for repeat in repeats},
            arms=(SWEEP, *HISTORY_TEST_ARMS),
            slips={(rule_id, repeat): slip for rule_id in slips for repeat, slip in slips[rule_id].items()},
        )
        self._plan = plan = Plan(suite, target, skip_unfit=True, subset=subset, sampled=True, user=user)
        _require_same_conversations(plan, tables, outcomes)
        source = plan.source.live()
        assert source is not None
        self._source = source

        cases_by_rule = defaultdict(list)
        for case in plan.cases:
            cases_by_rule[case.context.rule.id].append(case)
        messages = dict(zip(tables.trials["case_id"], tables.trials["question"], strict=True))
        self._designs = [
            design_history_tests(
                rule, cases_by_rule[rule.id], source, swept[rule.id], slips[rule.id], messages
            )
            for rule in rules
        ]
        wanted_ids = set[str]().union(*(design.case_ids for design in self._designs))
        self._cases = [case for case in plan.cases if case.id in wanted_ids]
        longest_prompt = int(tables.trials["prompt_tokens"].fillna(0).to_numpy().max(initial=0))
        target.reserve_context(longest_prompt + plan.settings.max_tokens)

    def cost(self) -> HistoryCost:
        """Return what `run` would take, without loading a model or writing anything."""
        answered = answered_cases(self._run)
        if holds_run(self._run.path / HISTORY_FOLDER):
            with open_run(self._run.path / HISTORY_FOLDER) as side_run:
                answered |= answered_cases(side_run)
        stored = [case for case in self._cases if (case.id, case.context.config_hash) in answered]
        pending = [case for case in self._cases if (case.id, case.context.config_hash) not in answered]
        requests = self._request_keys(pending) - self._request_keys(stored)
        return HistoryCost(
            pending_trials=len(pending),
            stored_trials=len(stored),
            prompt_tokens=_prompt_tokens(pending),
            reply_tokens=len(requests) * self._plan.settings.max_tokens,
            other_models=self._other_models,
        )

    def run(self, executor: Executor) -> None:
        """Get the replies that are not stored yet, and store each rule's results in the explained run."""
        tables = self._tables
        side_tables = self._run_cases(executor) if self._cases else tables
        outcomes = case_outcomes(side_tables, tables.usual_defects)
        unchanged = side_tables.trials[side_tables.trials["arm"] == SWEEP]
        held_again = not unchanged["request_id"].isin(tables.trials["request_id"]).all()
        results = {}
        for design in self._designs:
            tests = HistoryTests(
                carrier=_carrier_test(design, outcomes),
                slip=_slip_test(design, outcomes),
                prohibition=design.rule.kind == "prohibition",
                held_again=held_again,
            )
            # The stored rule is hashed, since a report has only that one.
            (stored_rule,) = tables.meta.suite.rules_named(design.rule.id)
            results[design.rule.id] = to_stored(tests, tables, stored_rule)
        with self._run.transaction():
            add_history_tests(self._run, results)

    def _run_cases(self, executor: Executor) -> RunTables:
        """Run the cases into the side run, and return its tables."""
        entry = self._plan.target.entry
        # Another engine's replies are not this one's, so the conversations are then held again.
        bases = (self._run,) if holds_model(self._run, (entry.backend, entry.model)) else ()
        with open_run(self._run.path / HISTORY_FOLDER, create=True) as opened:
            side_run = replace(opened, bases=bases)
            executor.run(SweepPlanner(self._plan, self._scorer, side_run, selector=GridSelector(self._cases)))
            if self._judge:
                executor.run(JudgePlanner(side_run, self._scorer, self._judge))
            return read_tables(side_run)

    def _request_keys(self, cases: list[Case]) -> set[object]:
        return {bound.key for bound in self._source.request_bounds(cases) if not bound.is_for_the_user}


def _require_same_conversations(plan: Plan, tables: RunTables, outcomes: pd.DataFrame) -> None:
    """Raise InputError unless the plan has each of the sweep's cases, in the same repeat and under the same prompt."""
    planned = {(case.id, case.context.repeat, case.context.prompt_version) for case in plan.cases}
    swept = tables.trials[tables.trials["case_id"].isin(outcomes.index[outcomes["arm"] == SWEEP])]
    stored = set(zip(swept["case_id"], swept["repeat"], swept["prompt_version"], strict=True))
    if not stored <= planned or sorted(plan.planned.offered_tools) != tables.meta.tools["offered"]:
        raise InputError(
            "The conversations have changed since the run. Restore them, or run the suite again."
        )


def _prompt_tokens(cases: list[Case]) -> int:
    """Estimate the prompt tokens to compute: each conversation once, and each changed prompt that branches off one."""
    lengths: dict[object, int] = defaultdict(int)
    for case in cases:
        context = case.context
        key = (context.repeat, context.prompt_key) if case.arm.is_the_conversation else case.id
        lengths[key] = max(lengths[key], context.length)
    return sum(lengths.values())


def _carrier_test(design: HistoryDesign, outcomes: pd.DataFrame) -> CarrierTest:
    if design.cell is None:
        return CarrierTest(not_run="no_history")
    without_rule, without_replies, without_both = (
        compare(outcomes, design.pairs[arm], design.rule)
        for arm in (WITHOUT_RULE, WITHOUT_REPLIES, WITHOUT_BOTH)
    )
    return CarrierTest(
        conclusion=conclude_carrier(without_rule, without_replies, without_both),
        length=design.cell.length,
        turn=design.cell.turn,
        without_rule=without_rule,
        without_replies=without_replies,
        without_both=without_both,
    )


def _slip_test(design: HistoryDesign, outcomes: pd.DataFrame) -> SlipTest:
    if design.why_no_slip_test:
        return SlipTest(not_run=design.why_no_slip_test)
    after_slip = compare(outcomes, design.pairs[SLIP], design.rule)
    return SlipTest(
        conclude_slip(after_slip), same_question=design.asks_the_slips_question, after_slip=after_slip
    )
