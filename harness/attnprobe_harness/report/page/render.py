"""Fills a template. Everything is escaped, and the page's policy lets only its own script run."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from attnprobe_harness.report.page.cell_details import CellDetails
from attnprobe_harness.report.words import fix_text, labels

PACKAGE = "attnprobe_harness.report.page"
FILTERS = ("rate_label", "rate_bounds", "rate_interval", "score_interval", "points_interval")
MEDIA_TYPES = {".png": "image/png", ".svg": "image/svg+xml"}


def render(template: str, details: CellDetails, **values: Any) -> str:
    pages = Environment(loader=PackageLoader(PACKAGE), autoescape=True, undefined=StrictUndefined)
    pages.trim_blocks = pages.lstrip_blocks = True
    pages.filters |= {name: getattr(labels, name) for name in FILTERS}
    pages.filters |= {"count": "{:,}".format, "embedded": _embedded}
    pages.globals["fix_text"] = fix_text
    style, script = (
        (files(PACKAGE) / "templates" / name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": Markup(style), "script": Markup(script), "script_hash": script_hash}
    return pages.get_template(template).render(details=details.as_json(), **assets, **values)


def _embedded(figure: Path) -> str:
    return f"data:{MEDIA_TYPES[figure.suffix]};base64,{base64.b64encode(figure.read_bytes()).decode()}"
