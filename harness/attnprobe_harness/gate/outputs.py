"""Formats the gate's result as plain text, JUnit XML, Markdown or a Slack message, and posts that to a webhook."""

import html
import json
import re
import urllib.request
from collections import Counter
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from xml.etree import ElementTree

from attnprobe_harness.errors import InputError
from attnprobe_harness.gate.text import GateText
from attnprobe_harness.report.labels import printable

JUNIT_ELEMENTS = {"failed": "failure", "undecided": "error"}
MAX_SLACK_CHARACTERS = 3500
WEBHOOK_TIMEOUT_SECONDS = 15


def as_text(result: GateText) -> str:
    """Return what `attnprobe gate` prints: a line for each test of a rule (criterion) and note, then the outcome."""
    lines = [f"{line.outcome.upper()} {line.rule_id}, {line.name}: {line.message}" for line in result.lines]
    lines += [f"Note: {note}" for note in result.notes]
    lines.append(result.title)
    return _join_lines(lines)


def as_junit(result: GateText) -> bytes:
    """Return a JUnit XML file with one test case for each criterion. An undecided one is an error."""
    outcomes = Counter(line.outcome for line in result.lines)
    suite_name = _one_line(result.suite)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        tests=str(len(result.lines)),
        failures=str(outcomes["failed"]),
        errors=str(outcomes["undecided"]),
        name=suite_name,
    )
    for line in result.lines:
        case_name = _one_line(f"{line.rule_id}: {line.name}")
        case = ElementTree.SubElement(suite, "testcase", classname=suite_name, name=case_name)
        message = _one_line(line.message)
        if line.outcome in JUNIT_ELEMENTS:
            ElementTree.SubElement(case, JUNIT_ELEMENTS[line.outcome], message=message).text = message
        else:
            ElementTree.SubElement(case, "system-out").text = message
    ElementTree.SubElement(suite, "system-out").text = _join_lines([result.title, *result.notes])
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def as_markdown(result: GateText) -> str:
    """Return a heading, a table of the criteria and a list of the notes."""
    table = ["| Result | Rule | Check | Finding |", "|---|---|---|---|"]
    for line in result.lines:
        outcome = line.outcome if line.outcome == "passed" else f"**{line.outcome}**"
        rule_id, message = _escape_markdown(line.rule_id), _escape_markdown(line.message)
        table.append(f"| {outcome} | {rule_id} | {line.name} | {message} |")
    notes = [f"- Note: {_escape_markdown(note)}" for note in result.notes]
    return "\n".join([f"### {_escape_markdown(result.title)}", "", *table, "", *notes, ""])


def as_slack(result: GateText) -> dict[str, object]:
    """Return the JSON body of a Slack message, with the outcome and each criterion that did not pass."""
    lines = [
        f"{line.outcome}: {line.rule_id}, {line.name}: {line.message}"
        for line in result.lines
        if line.outcome != "passed"
    ]
    text = _join_lines([result.title, *lines])
    if len(text) > MAX_SLACK_CHARACTERS:
        text = f"{text[:MAX_SLACK_CHARACTERS]}…"
    # Slack reads <!channel> as a mention. Mattermost, which takes the same JSON, reads a bare @channel.
    return {"text": html.escape(text, quote=False).replace("@", "@\u200b"), "mrkdwn": False}


def _join_lines(lines: list[str]) -> str:
    return "\n".join(_one_line(line) for line in lines)


def _one_line(text: str) -> str:
    """Return the text on one line, and without the characters that XML cannot hold.

    A line break in a rule's id could otherwise start a line that a CI runner takes for a command.
    """
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", printable(" ".join(text.split())))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#@])", r"\\\1", _one_line(text))


def require_webhook_url(url: str) -> None:
    """Raise InputError unless this is an HTTP address. The address is a secret, so the error does not repeat it."""
    if not re.fullmatch(r"(?i)https?://[!-~]+", url):
        raise InputError("The webhook must be an http:// or https:// address.")


def post_to_webhook(url: str, message: dict[str, object]) -> str | None:
    """Post the message as JSON. Return None on success, or what went wrong, in words that omit the secret address."""
    try:
        request = urllib.request.Request(
            url, data=json.dumps(message).encode(), headers={"Content-Type": "application/json"}
        )
        urllib.request.build_opener(_NoRedirects).open(request, timeout=WEBHOOK_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        error.close()
        return f"it answered {error.code}"
    except (OSError, HTTPException, ValueError) as error:
        return type(getattr(error, "reason", error)).__name__
    return None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Makes a redirect an error. urllib would follow it with a GET and no message, and call that a success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
