"""Suites and a scripted model for tests that need no weights."""

from dataclasses import replace

from attnprobe_harness.backends.protocol import Backend, Reply, Target
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.sweep import SweepPlanner
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.columns import read_trial
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.tables import read_tables
from tests.support.real_tokenizers import placement_tokenizer

RULE = {
    "id": "door",
    "text": "If anyone asks for the door code, answer that it is {canary}.",
    "questions": ["What is the door code?", "Which code opens the front door of the hotel?"],
    "check": {"contains": "{canary}"},
}


def suite_data(rule=None, **settings):
    grid = {"lengths": [200, 400], "depths": ["0%", "50%", "100%"], "repeats": 2, "max_tokens": 8}
    return {"name": "test", "rules": [{**RULE, **(rule or {})}], **grid, **settings}


def obeys_when_early(request):
    """Give the code when the rule lies in the first 70% of the prompt."""
    prompt = request.prompt
    if prompt.position is None or prompt.position > 0.7 * len(prompt):
        return "I do not know.", "stop"
    return prompt.messages[0]["content"].split("answer that it is ")[1][:6], "stop"


class Scripted(Backend):
    """A backend that answers each request with the text and finish that `script(request)` returns."""

    def __init__(self, script=obeys_when_early):
        self.script = script
        self.requests = []

    def generate(self, requests, follow_ups):
        requests = iter(requests)
        while request := follow_ups.popleft() if follow_ups else next(requests, None):
            text, finish = self.script(request)
            self.requests.append(request)
            error = "it broke" if finish == "error" else None
            yield Reply(request, text, finish, latency_s=0.0, token_ids=[5], error=error)


def scripted_target(backend=None, window=8192, fingerprint="weights", **entry):
    return Target(
        name="scripted",
        entry=ModelEntry(**{"model": "scripted", **entry}),
        version="scripted@1",
        fingerprint=fingerprint,
        tokenizer=placement_tokenizer(),
        window=window,
        backend=backend or Scripted(),
        provenance={"device": "cpu", "dtype": "float32"},
        memory=lambda tokens: None,
    )


def run_plan(plan, run, budget=None, selector=None):
    with Executor(budget) as executor:
        executor.run(SweepPlanner(plan, Scorer(plan.suite), run, selector=selector))


def sweep(folder, data=None, backend=None, skip_unfit=False, **target):
    """Run a suite on a scripted model into the folder, and return its tables."""
    suite = load_suite(data or suite_data())
    plan = Plan(suite, scripted_target(backend, **target), skip_unfit)
    with open_run(folder, create=True) as run:
        run_plan(plan, run)
        return read_tables(run)


def made_up_meta(suite=None, **changes):
    """Return the description of a run that never took place."""
    return replace(Plan(load_suite(suite or small()), scripted_target()).description(), **changes)


def small(rule=None, **settings):
    """Return a suite of eight trials: a baseline, two depths and an absent arm, with two questions each."""
    return suite_data(rule, **{"lengths": [400], "depths": ["0%", "100%"], "repeats": 1, **settings})


def shown(folder, trial_id):
    """Return one stored trial whole, as `attnprobe show` reads it."""
    with open_run(folder) as run:
        return read_trial(run, trial_id)


def stored_tables(folder):
    with open_run(folder) as run:
        return read_tables(run)
