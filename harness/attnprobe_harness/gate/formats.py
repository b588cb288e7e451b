"""The gate's result as plain text, JUnit XML, Markdown and a Slack message."""

import html
import re
from collections import Counter
from xml.etree import ElementTree

from attnprobe_harness.gate.text import GateText
from attnprobe_harness.report.labels import printable

SLACK_CHARACTERS = 3500
JUNIT_ELEMENTS = {"failed": "failure", "undecided": "error"}


def as_text(result: GateText) -> str:
    lines = [f"{line.outcome.upper()} {line.rule_id}, {line.name}: {line.message}" for line in result.lines]
    return "\n".join(map(_one_line, [*lines, *(f"Note: {note}" for note in result.notes), result.title]))


def as_junit(result: GateText) -> bytes:
    counts, name = Counter(line.outcome for line in result.lines), _one_line(result.suite)
    totals = {"tests": len(result.lines), "failures": counts["failed"], "errors": counts["undecided"]}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {key: str(n) for key, n in totals.items()}, name=name)
    for line in result.lines:
        case = ElementTree.SubElement(
            suite, "testcase", classname=name, name=_one_line(f"{line.rule_id}: {line.name}")
        )
        message = _one_line(line.message)
        if line.outcome in JUNIT_ELEMENTS:
            ElementTree.SubElement(case, JUNIT_ELEMENTS[line.outcome], message=message).text = message
        else:
            ElementTree.SubElement(case, "system-out").text = message
    ElementTree.SubElement(suite, "system-out").text = "\n".join(
        map(_one_line, [result.title, *result.notes])
    )
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def as_markdown(result: GateText) -> str:
    rows = [
        f"| {line.outcome if line.outcome == 'passed' else f'**{line.outcome}**'} "
        f"| {_markdown(line.rule_id)} | {line.name} | {_markdown(line.message)} |"
        for line in result.lines
    ]
    table = ["| Result | Rule | Check | Finding |", "|---|---|---|---|", *rows]
    notes = [f"- Note: {_markdown(note)}" for note in result.notes]
    return "\n".join([f"### {_markdown(result.title)}", "", *table, "", *notes, ""])


def as_slack(result: GateText) -> dict[str, object]:
    """A check that passed is left out."""
    shown = (line for line in result.lines if line.outcome != "passed")
    lines = [f"{line.outcome}: {line.rule_id}, {line.name}: {line.message}" for line in shown]
    text = "\n".join(map(_one_line, [result.title, *lines]))
    text = text if len(text) <= SLACK_CHARACTERS else f"{text[:SLACK_CHARACTERS]}…"
    # Slack reads <!channel> as a mention. Mattermost, which takes the same JSON, reads a bare @channel.
    return {"text": html.escape(text, quote=False).replace("@", "@\u200b"), "mrkdwn": False}


def _one_line(text: str) -> str:
    """A line of its own could be a command to a CI runner, and XML cannot hold every character."""
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", printable(" ".join(text.split())))


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#@])", r"\\\1", _one_line(text))
