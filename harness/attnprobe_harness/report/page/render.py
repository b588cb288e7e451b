"""Fills a template. Everything is escaped, and the page's policy lets only its own script run."""

import base64
import hashlib
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from attnprobe_harness.report import labels
from attnprobe_harness.report.page.cell_details import CellDetails
from attnprobe_harness.report.words import explain_labels, fix_text

PACKAGE = "attnprobe_harness.report.page"
FILTERS = ("rate_label", "rate_bounds", "rate_interval", "score_interval", "points_interval")
MEDIA_TYPES = {".png": "image/png", ".svg": "image/svg+xml"}


def render(template: str, details: CellDetails, **values: Any) -> str:
    pages = Environment(loader=PackageLoader(PACKAGE), autoescape=True, undefined=StrictUndefined)
    pages.trim_blocks = pages.lstrip_blocks = True
    pages.filters |= {name: getattr(labels, name) for name in FILTERS}
    pages.filters |= {"count": "{:,}".format, "embedded": _embedded, "anchor": _anchor, "commands": _commands}
    pages.globals |= {"fix_text": fix_text, "explain_labels": explain_labels}
    style, script = _asset("page.css"), _asset("page.js") + _asset("downloads.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": Markup(style), "script": Markup(script), "script_hash": script_hash}
    return pages.get_template(template).render(details=details.as_json(), **assets, **values)


def _asset(name: str) -> str:
    return (files(PACKAGE) / "templates" / name).read_text("utf-8")


def _anchor(rule_id: str) -> str:
    """By name, so that a shared link leads to the same rule when the order changes."""
    return f"rule-{labels.file_stem(rule_id)}"


def _commands(text: str) -> Markup:
    """What a message has between backticks, as code."""
    pieces = enumerate(re.split(r"`([^`]+)`", text))
    return Markup().join(Markup("<code>{}</code>").format(piece) if at % 2 else piece for at, piece in pieces)


def _embedded(figure: Path) -> str:
    return f"data:{MEDIA_TYPES[figure.suffix]};base64,{base64.b64encode(figure.read_bytes()).decode()}"
