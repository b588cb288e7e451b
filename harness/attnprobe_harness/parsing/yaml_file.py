"""Reads YAML into a schema. A mistake names the file, the line, the key and the fix."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from yaml.resolver import Resolver

from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, UnknownKeyError, canonical_key, read_text
from attnprobe_harness.parsing.yaml_traps import Doubt, doubts, drop_final_line_break, split_values

Schema = TypeVar("Schema", bound=BaseModel)

MAX_NODES = 200_000  # counted with every alias expanded
MAX_NESTING = 50
MAX_MISTAKES_SHOWN = 5

FIXES = {
    "missing": "is missing. Add it.",
    "too_short": "is empty. Give at least one.",
    "model_type": "should be a set of `key: value` lines.",
    "dict_type": "should be a set of `key: value` lines.",
    "string_type": "should be text. Put quotes around text that holds ': ', '{' or '['.",
}


# LibYAML's parser, because PyYAML's own refuses the question mark in `[Who are you?]`.
class VerbatimLoader(yaml.CSafeLoader):
    """Leaves scalars as typed. YAML would read the code 0042 as 34, `no` as false and 8.000 as 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


def with_yaml_types(node: yaml.Node) -> yaml.Node:
    """A copy in which an unquoted 4 or `false` is a number or a boolean, as other libraries expect."""
    marks = node.start_mark, node.end_mark
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [*map(with_yaml_types, node.value)], *marks, node.flow_style)
    if isinstance(node, yaml.MappingNode):
        pairs = [(key, with_yaml_types(item)) for key, item in node.value]
        return yaml.MappingNode(node.tag, pairs, *marks, node.flow_style)
    assert isinstance(node, yaml.ScalarNode)
    if node.style:
        return node
    return yaml.ScalarNode(Resolver().resolve(yaml.ScalarNode, node.value, (True, False)), node.value, *marks)


def load_yaml(path: Path, schema: type[Schema], retype: Callable[[yaml.Node], None] | None = None) -> Schema:
    """Every value is text until the schema reads it, except those that `retype` changes in the tree."""
    text = read_text(path)
    try:
        _check_events(text, path)
        reader = VerbatimLoader(text)
        root = reader.get_single_node()
        if root is None:
            raise InputError(f"{path} is empty. `attnprobe init` writes an example.")
        _check_nodes(root, path)
        if retype:
            retype(root)
        _refuse_traps(root, text, path)
        data = reader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({error.problem}). {_syntax_advice(text)}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML ({error}).") from None
    return validate(data, schema, str(path), path.parent, root)


def _syntax_advice(text: str) -> str:
    """Text that was pasted from a chat or a web page has faults that the parser's message does not name."""
    if re.match(r"\s*```", text):
        return "Remove the Markdown fence (```) around it."
    if found := re.search(r"(?m)^[ -]*(?:[\w-]+:)?\xa0", text):
        line = text.count("\n", 0, found.start()) + 1
        return f"Line {line} has a no-break space, which YAML does not read as a space. Type a plain one."
    return "Indent with spaces, and put quotes around text that holds ': ', '{' or '['."


def validate(
    data: object, schema: type[Schema], source: str, folder: Path = Path(), root: yaml.Node | None = None
) -> Schema:
    try:
        return schema.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        mistakes = error.errors()
        # A list whose items were all refused is not also empty.
        causes = [mistake for mistake in mistakes if mistake["type"] != "too_short"] or mistakes
        lines = [_describe(mistake, source, root) for mistake in causes[:MAX_MISTAKES_SHOWN]]
        raise InputError("\n".join(lines)) from None


def _check_nodes(root: yaml.Node, path: Path) -> None:
    """Follows the aliases, as whatever reads the data will."""
    pending, count, characters = deque([(root, 1)]), 1, 0
    while pending:
        node, nesting = pending.popleft()
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value], path)
            children = [child for pair in node.value for child in pair]
        pending += [(child, nesting + 1) for child in children]
        count += len(children)
        characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if count > MAX_NODES or characters > MAX_FILE_BYTES or (children and nesting > MAX_NESTING):
            raise InputError(
                f"{path} expands past the limits of {MAX_NODES:,} values, {MAX_FILE_BYTES // 10**6} MB and "
                f"{MAX_NESTING} levels. Use fewer aliases."
            )


def _refuse_traps(root: yaml.Node, text: str, path: Path) -> None:
    lines, pending, found = text.split("\n"), [root], set[Doubt]()
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            found.update(split_values(node))
            for key, value in node.value:
                drop_final_line_break(key.value, value)
                found.update(doubts(key.value, value, lines))
                pending.append(value)
    if shown := sorted(found)[:MAX_MISTAKES_SHOWN]:
        raise InputError("\n".join(f"{path}, line {line}: {doubt}" for line, doubt in shown))


def _check_keys(keys: list[yaml.Node], path: Path) -> None:
    seen = set()
    for key in keys:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: a key must be a name. Put quotes around text that holds '{{' or '['.")
        if key.value in seen:
            raise InputError(f"{where}: {key.value} is given twice.")
        seen.add(key.value)


def _check_events(text: str, path: Path) -> None:
    lines, nesting, count = text.split("\n"), 0, 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        nesting += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        count += isinstance(event, yaml.NodeEvent)
        if nesting > MAX_NESTING:
            raise InputError(f"{path} is nested more than {MAX_NESTING} levels deep.")
        if count > MAX_NODES:
            raise InputError(f"{path} is over the limit of {MAX_NODES:,} values. Split it.")
        # In `text: Ask for room #5`, YAML would drop `#5` as a comment.
        if isinstance(event, yaml.ScalarEvent) and event.value and not event.style and event.end_mark:
            line, column = event.end_mark.line, event.end_mark.column
            if line < len(lines) and re.match(r" #\d", lines[line][column : column + 3]):
                raise InputError(
                    f"{path}, line {line + 1}: YAML reads everything from '#' on as a comment. "
                    "Put quotes around the text, or a space after the '#' if it is a comment."
                )


def _describe(mistake: Any, source: str, root: yaml.Node | None) -> str:
    location = list(mistake["loc"])
    cause = mistake.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        location.append(cause.key)
    if cause is not None:
        fix = str(cause)
    else:
        # Where a key may have been pasted by mistake, the value is not repeated.
        private = {"api_key_env", "base_url", "params", "load"} & set(location)
        typed = "" if private else f", not {str(mistake['input'])[:60]!r}"
        generic = f"{mistake['msg'].removeprefix('Input ')}{typed}."
        fix = FIXES.get(mistake["type"], generic)
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    line = f", line {_line(root, location)}" if root is not None else ""
    return f"{source}{line}: {key}: {fix}" if key else f"{source}: {fix}"


def _line(node: yaml.Node, location: Sequence[int | str]) -> int:
    line = node.start_mark.line
    for part in location:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            node = node.value[part]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if canonical_key(key.value) == canonical_key(part):
                    node, line = value, key.start_mark.line
                    break
    return line + 1
