"""A run in the terminal, in the page's order: a line for each rule, and then where, why and what to do."""

from collections.abc import Collection, Iterator
from typing import Literal

from rich.console import Group, RenderableType
from rich.text import Text

from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.labels import printable, run_line
from attnprobe_harness.report.terminal.explanation import explanation_evidence
from attnprobe_harness.report.terminal.fix import fix_evidence, side_effects_table
from attnprobe_harness.report.terminal.tables import (
    agreement_table,
    column_table,
    line,
    map_tables,
    note,
    title,
)
from attnprobe_harness.report.words import advice_text
from attnprobe_harness.report.words.answers import Answers, answers

Question = Literal["where", "why", "fix"]


def story(run: RunFindings, in_full: Collection[Question]) -> Group:
    """Each question gets its answer, and those that the command was about get their evidence too."""
    rules = answers(run)
    parts: list[RenderableType] = [line(run_line(run.scored.meta)), ""]
    if len(rules) > 1:
        columns = {
            "rule": [printable(one.found.rule_id) for one in rules],
            "state": [one.state for one in rules],
            "what to do": [printable(one.action) for one in rules],
        }
        parts += [column_table(columns, prose="what to do"), ""]
    if "where" in in_full:
        parts.append(agreement_table(run.tables))
    parts += (part for one in rules for part in _rule(one, run, in_full))
    return Group(*parts, *(side_effects_table(run.fix) if "fix" in in_full and run.fix else ()))


def _rule(one: Answers, run: RunFindings, in_full: Collection[Question]) -> Iterator[RenderableType]:
    found, meta = one.found, run.scored.meta
    yield title(f"{found.rule_id}: {one.state}")
    yield _answer("Where does it fail?", one.where)
    if "where" in in_full:
        yield from ("", *map_tables(found, meta), "")
        yield from (line(f"- {ground}") for ground in advice_text.grounds(found, meta))
        yield from (note(flag.message) for flag in found.flags)
        yield ""
    if one.explanation or one.tone == "bad":
        cause = one.explanation and one.explanation.cause_headline
        yield _answer("Why?", f"{one.why} {cause or ''}")
    if "why" in in_full and one.explanation:
        yield from (*explanation_evidence(one.explanation, meta), "")
    yield _answer("What do I do?", one.action)
    if "fix" in in_full and one.fix and run.fix:
        yield from ("", *fix_evidence(one.fix, run.fix, meta))
    elif "fix" in in_full and run.fix and run.fix.of_rule(found.rule_id):
        yield line("Outcome: nothing to fix.")
    yield ""


def _answer(question: str, answer: str) -> Text:
    return Text.assemble((question, "bold"), " ", printable(answer.strip()))
