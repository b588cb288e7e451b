"""Turns the tool definitions of each API into OpenAI's form, which chat templates take."""

import json
from typing import Any

from attnprobe_harness.logs.conversation import Tool
from attnprobe_harness.logs.messages import MalformedError, tidy_keys
from attnprobe_harness.parsing.base import canonical_key

NO_ARGUMENTS = {"type": "object", "properties": {}}


def listed_tools(data: Any) -> list[Any]:
    """From a list, a request that holds one, a lone tool, or any of them as JSON text."""
    if isinstance(data, str):
        try:
            data = json.loads(data.strip() or "[]")
        except (ValueError, RecursionError):
            raise MalformedError("its tools are not valid JSON") from None
    keys = tidy_keys(data)
    data = keys.get("tools", keys.get("functions", data))
    return list(data) if isinstance(data, list | tuple) else [data] if data else []


def as_function(data: Any) -> Tool | None:
    """None for a tool that is no function, such as a provider's own web search."""
    outer = tidy_keys(data)
    function = tidy_keys(outer["function"]) if "function" in outer else outer
    if not isinstance(function.get("name"), str) or canonical_key(outer.get("type") or "function") not in (
        "function",
        "custom",
    ):
        return None
    if "function" in outer:
        return {**outer, "type": "function", "function": function}
    schema = function.get("parameters") or function.get("input_schema") or function.get("inputschema")
    described = {"name": function["name"], "description": function.get("description") or ""}
    return {"type": "function", "function": {**described, "parameters": schema or NO_ARGUMENTS}}
