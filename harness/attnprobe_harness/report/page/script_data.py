"""Writes the data that the page's script reads."""

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup


def to_json(value: object) -> Markup:
    """Return compact JSON that is safe inside a script element. It is ASCII, so its length is its size in bytes."""
    return htmlsafe_json_dumps(value, separators=(",", ":"))
