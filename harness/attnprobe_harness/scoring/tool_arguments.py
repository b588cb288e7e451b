"""Types the arguments of XML-style tool calls, in which the text `90417` and the number 90417 look alike."""

import ast
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attnprobe_harness.logs.conversation import Tool

ArgumentTypes = Mapping[str, Mapping[str, Sequence[str]]]  # JSON Schema types, by tool and then by argument

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_LITERALS = {"true": True, "false": False, "null": None, "none": None}
_DEEPEST_SCHEMA = 8  # A $ref may lead back to itself.


def argument_types(tools: Sequence[Tool] | None, text: str) -> ArgumentTypes:
    """Return the argument types of the tools that `text` names. They are stored with it, to read it again."""
    folded, found = text.casefold(), {}
    for function in (tool["function"] for tool in tools or ()):
        schema = function.get("parameters")
        if function["name"].casefold() in folded and isinstance(schema, dict):
            properties = schema.get("properties")
            found[function["name"]] = {
                key: list(dict.fromkeys(_types(value, schema)))
                for key, value in (properties.items() if isinstance(properties, dict) else ())
            }
    return found


def typed(written: str, types: Sequence[str]) -> Any:
    """Return the value of an argument. It stays text where the schema allows text, or where no type fits."""
    value = literal(written)
    if "string" in types:
        return None if value is None and "null" in types else written
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    name = _TYPE_NAMES.get(type(value))
    return value if name in types or (name == "integer" and "number" in types) else written


def literal(written: str) -> Any:
    """Return the value that the text spells in JSON or in Python, or else the text. Templates write both."""
    bare = written.strip()
    if bare.lower() in _LITERALS:
        return _LITERALS[bare.lower()]
    try:
        value = json.loads(bare)
    except ValueError:
        if not bare.startswith(("[", "{")):
            return written
        try:
            value = json.loads(json.dumps(ast.literal_eval(bare)))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            return written
    is_text = isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value))
    return written if is_text else value


def _types(schema: Any, root: dict[str, Any], depth: int = 0) -> Iterator[str]:
    if not isinstance(schema, dict) or depth > _DEEPEST_SCHEMA:
        return
    declared = schema.get("type") or []
    yield from (str(name).lower() for name in (declared if isinstance(declared, list) else [declared]))
    if schema.get("nullable"):
        yield "null"
    for value in [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        yield _TYPE_NAMES.get(type(value), "string")
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in _listed(schema, key)]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        choices.append(target)
    for choice in choices:
        yield from _types(choice, root, depth + 1)


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
