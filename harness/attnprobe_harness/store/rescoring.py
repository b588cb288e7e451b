"""Scores a stored run again, by its own checks or by those of an edited suite."""

from __future__ import annotations

from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.suite import Rule, Suite
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import now
from attnprobe_harness.store.verdicts import rescore


def rescore_run(run: RunFolder, edited: Suite | None) -> Scorer:
    scorer = edited_scorer(run, edited)
    with run.database:
        run.set_meta(suite=scorer.suite.as_data(), described=now())
        rescore(run, scorer)
    return scorer


def edited_scorer(run: RunFolder, edited: Suite | None) -> Scorer:
    scorer = stored_scorer(run)
    if edited is None:
        return scorer
    rules = tuple(_edited_rule(rule, edited) for rule in scorer.suite.rules)
    return Scorer(scorer.suite.model_copy(update={"rules": rules}))


def trusted_scorer(run: RunFolder, suite: Suite | None) -> Scorer:
    """The run's own checks, with those that are code loaded from the user's `suite`."""
    scorer = edited_scorer(run, suite)
    for rule, stored in zip(scorer.suite.rules, stored_scorer(run).suite.rules, strict=True):
        if (rule.check.as_data(), rule.expect) != (stored.check.as_data(), stored.expect):
            raise InputError(
                f"The suite changes the check or expect of {rule.id}. "
                f"Score the run by it first: `attnprobe score {run.path} --suite FILE`."
            )
    return scorer


def stored_scorer(run: RunFolder) -> Scorer:
    """A run folder may come from anyone, so the code that it names is never run."""
    suite = run.description().suite
    return Scorer(suite, skipped={rule.id for rule in suite.rules if rule.runs_code})


def _edited_rule(rule: Rule, edited: Suite) -> Rule:
    def asked(of: Rule) -> Any:
        return of.text, of.quote, of.questions, of.recall and of.recall.question

    new = next((other for other in edited.rules if other.id == rule.id), None)
    if new is None or asked(new) != asked(rule):
        raise InputError(
            f"The suite lacks the rule {rule.id}, or changes its text or questions. That needs new replies: "
            "use `attnprobe run`."
        )
    return new
