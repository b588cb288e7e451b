"""Finds the suite and the models for `explain`'s tests on the history of a live run.

What keeps these tests from running is a warning, since the interventions on attention need none of it.
"""

import warnings
from collections.abc import Sequence
from uuid import uuid4

from attnprobe.api.targets import PathLike, find_target, find_user, isolate_if_hooked, with_run_prompting
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.history.runner import HistoryTestRunner
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.verdicts import trusted_suite


def plan_history_tests(
    run: RunFolder,
    target: Target,
    rule_ids: Sequence[str],
    given_suite: Suite | None,
    models: PathLike | None,
    is_from_run: bool,
) -> HistoryTestRunner | None:
    """Return the runner of these rules' tests, or warn and return None. `is_from_run` says that no model was named."""
    meta = run.description()
    try:
        suite = trusted_suite(run, given_suite)
        if (
            given_suite and given_suite.conversations
        ):  # The logs may have moved, and the runner checks their text.
            suite = suite.model_copy(update={"conversations": given_suite.conversations})
        rules = suite.rules_named(rule_ids)
        judged_ids = [rule.id for rule in rules if rule.rubric]
        judge = _find_judge(meta, models, judged_ids) if judged_ids else None
        rules = [rule for rule in rules if judge or not rule.rubric]
        if not rules:
            return None
        target = with_run_prompting(target, meta, is_from_run)
        if user := find_user(suite, target, models):
            user.check_ready()
        return HistoryTestRunner(run, suite, rules, target, user=user, judge=judge)
    except InputError as error:
        _warn_of_skipping(error)
        return None


def run_history_tests(runner: HistoryTestRunner, executor: Executor) -> None:
    """Run the tests, and warn if they cannot go on, as when a function of the user's raises."""
    try:
        runner.run(executor)
    except InputError as error:
        _warn_of_skipping(error)


def _find_judge(meta: RunMeta, models: PathLike | None, rule_ids: Sequence[str]) -> Target | None:
    """Return the run's judge, or warn that the rules which need it are skipped."""
    try:
        name = meta.judge["name"] if meta.judge else meta.suite.judge
        if not name:
            raise InputError("The run has none: `attnprobe score RUN --judge MODEL`.")
        judge = isolate_if_hooked(find_target(name, models), uuid4().hex)
        judge.check_ready()
    except InputError as error:
        warnings.warn(
            f"The history tests of {', '.join(rule_ids)} are skipped, since they need the run's judge. {error}",
            stacklevel=2,
        )
        return None
    return judge


def _warn_of_skipping(error: InputError) -> None:
    warnings.warn(
        f"The history tests (what carries the behaviour, and whether a slip spreads) are skipped. {error}",
        stacklevel=3,
    )
