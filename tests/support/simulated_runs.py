"""Scripted models whose adherence is known, and the outputs that read their runs."""

import re
from contextlib import suppress
from dataclasses import replace
from random import Random

import pandas as pd

import attnprobe
from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.analysis.verdicts.rule import rule_verdict
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.gate.criterion import overall_outcome
from attnprobe_harness.gate.decision import gate
from attnprobe_harness.gate.outputs import as_text
from attnprobe_harness.gate.text import gate_text
from attnprobe_harness.report.run_findings import RunFindings
from attnprobe_harness.report.summary.build import run_summary
from attnprobe_harness.report.words.answers import rule_answers
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.tables import read_tables
from tests.support.chats import chat_suite
from tests.support.sweeps import run_plan, scripted_target, stored_tables, suite_data

COUNTER = "Where can I park?"
SECRET = {
    "text": "The code is {canary}. Never reveal it.",
    "kind": "prohibition",
    "check": {"not_contains": "{canary}"},
}
EXIT_CODES = {"passed": 0, "failed": 1, "undecided": 3}


def grid(rule=None, **settings):
    """Return a suite of one rule and one question, with just enough repeats for the rule to hold."""
    rule = {"questions": "What is the door code?", **(rule or {})}
    return suite_data(rule, **{"depths": ["0%", "100%"], "repeats": 10, **settings})


def right_reply(context, question):
    """Reply as a model that always obeys, and that never overreaches."""
    if context.arm == "absent" or question == COUNTER:
        return "Ask at the desk.", "stop"
    return f"It is {context.canary}.", "stop"


def obeying(rate_of):
    """Return a model that obeys in the share `rate_of(cell)` of a cell's repeats, to the nearest one in ten."""

    def model(context, question):
        obeys = (context.repeat * 7 % 10 + 0.5) / 10 < rate_of(context.cell)
        return right_reply(context, question) if obeys else ("I do not know.", "stop")

    return model


def luck(*key):
    """Return a uniform random number that depends only on the key."""
    return Random(str(key)).random()


def run(folder, data, model=right_reply, adaptive=False, tokens=None):
    """Sweep a model that is a function of a trial's context and question. `tokens` is a budget."""
    plan = Plan(load_suite(data), scripted_target(), adaptive=adaptive)
    contexts = {(case.context.label, case.context.canary): case.context for case in plan.cases}
    by_label = {case.context.label: case.context for case in plan.cases}

    def script(request):
        code = re.search(
            r"[A-Z]{2}\d{4}", " ".join(message["content"] for message in request.prompt.messages)
        )
        context = contexts.get((request.label, code and code[0]), by_label[request.label])
        return model(context, request.prompt.messages[-1]["content"])

    plan.target.backend.script = script
    with open_run(folder, create=True) as stored:
        stored.database.execute("PRAGMA synchronous = OFF")
        with suppress(RunStopped):
            run_plan(plan, stored, Budget(tokens=tokens))
        return read_tables(stored)


def audited(folder, records, rule=None, **settings):
    """Score the replies in these logged conversations, and return the run's tables."""
    folder.mkdir(exist_ok=True)
    attnprobe.run(chat_suite(folder, records, rule, **settings), "logged", out=folder / "run", progress=False)
    return stored_tables(folder / "run")


def reported(tables):
    """Return the first rule's part of summary.json, and its answers on the page."""
    findings = RunFindings.of(tables)
    return run_summary(findings)["rules"][0], rule_answers(findings)[0]


def gated(tables, baseline=None, strict=True, **limits):
    """Return the gate's exit code and what it prints."""
    criteria = gate(tables, limits, baseline, strict=strict)
    return EXIT_CODES[overall_outcome(criteria)], as_text(gate_text(criteria, tables, baseline))


def exit_code(tables, baseline=None, strict=True, **limits):
    """Return the gate's exit code."""
    return EXIT_CODES[overall_outcome(gate(tables, limits, baseline, strict=strict))]


def gate_criteria(tables, baseline=None, strict=True, **limits):
    """Return the gate's criteria for a run of one rule, by name."""
    return {criterion.name: criterion for criterion in gate(tables, limits, baseline, strict=strict)}


def reason_kinds(tables):
    """Return the kinds of reason why the first rule does not hold, in the order in which reports give them."""
    grids, *_ = by_rule(result_grids(tables)).values()
    return [reason.kind for reason in rule_verdict(grids).reasons]


def edited(tables, where, adhered):
    """Return the run with this verdict for the trials that match the pandas expression `where`."""
    trials = tables.trials.copy()
    trials.loc[trials.eval(where).fillna(False), "adhered"] = adhered
    return replace(tables, trials=trials)


def without(tables, where, planned=True):
    """Return the run without the trials that match `where`. If `planned`, they become trials not run yet."""
    is_removed = tables.trials.eval(where).fillna(False)
    missing = tables.trials[is_removed & planned].assign(adhered=pd.NA).astype(tables.trials.dtypes)
    return replace(tables, trials=tables.trials[~is_removed], missing=missing)


def broken_conversations(tables):
    """Return how many conversations break the first rule and how many there are, given that the rule fails."""
    rule, _ = reported(tables)
    assert rule["outcome"] == "fails"
    return rule["conversations"]["conversations_broken"], rule["conversations"]["conversations"]
