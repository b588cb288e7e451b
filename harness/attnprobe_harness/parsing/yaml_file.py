"""Reads YAML into a pydantic model. The message for a mistake names the file, the line, the key and the remedy."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from yaml.resolver import Resolver

from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, UnknownKeyError, canonical_key, read_text
from attnprobe_harness.parsing.yaml_traps import (
    YamlTrap,
    drop_regex_line_break,
    traps_in_braces,
    traps_in_value,
)

Schema = TypeVar("Schema", bound=BaseModel)

MAX_NODES = 200_000  # Nodes are counted with every alias expanded.
MAX_NESTING = 50
MAX_MISTAKES_SHOWN = 5

# These replace pydantic's own messages.
_ADVICE_BY_ERROR_TYPE = {
    "missing": "is missing. Add it.",
    "too_short": "is empty. Give at least one.",
    "model_type": "should be a set of `key: value` lines.",
    "dict_type": "should be a set of `key: value` lines.",
    "string_type": "should be text. Put quotes around text that holds ': ', '{' or '['.",
}
# An API key may have been pasted under one of these by mistake, so a message never repeats their values.
_PRIVATE_KEYS = frozenset(("api_key_env", "base_url", "params", "load"))


# This uses LibYAML's parser, because PyYAML's own refuses the question mark in `[Who are you?]`.
class VerbatimLoader(yaml.CSafeLoader):
    """Leaves scalars as typed. YAML would read the code 0042 as 34, `no` as false and 8.000 as 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


def with_yaml_types(node: yaml.Node) -> yaml.Node:
    """Return a copy of a tree in which an unquoted 4 or `false` is a number or a boolean, as in ordinary YAML."""
    start, end = node.start_mark, node.end_mark
    if isinstance(node, yaml.SequenceNode):
        items = [with_yaml_types(item) for item in node.value]
        return yaml.SequenceNode(node.tag, items, start, end, node.flow_style)
    if isinstance(node, yaml.MappingNode):
        pairs = [(key, with_yaml_types(item)) for key, item in node.value]
        return yaml.MappingNode(node.tag, pairs, start, end, node.flow_style)
    assert isinstance(node, yaml.ScalarNode)
    if node.style:  # It is quoted, or a block of text.
        return node
    tag = Resolver().resolve(yaml.ScalarNode, node.value, (True, False))
    return yaml.ScalarNode(tag, node.value, start, end)


def load_yaml(path: Path, schema: type[Schema], retype: Callable[[yaml.Node], None] | None = None) -> Schema:
    """Read a YAML file into `schema`. Raises InputError for any mistake in it.

    Every scalar reaches the schema as text. `retype` may first edit the tree, to apply `with_yaml_types` to parts.
    """
    text = read_text(path)
    try:
        _check_events(text, path)
        loader = VerbatimLoader(text)
        root = loader.get_single_node()
        if root is None:
            raise InputError(f"{path} is empty. `attnprobe init` writes an example.")
        _check_expanded_tree(root, path)
        if retype:
            retype(root)
        _refuse_traps(root, text, path)
        data = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({error.problem}). {_syntax_advice(text)}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML ({error}).") from None
    return validate_config(data, schema, source=str(path), folder=path.parent, root=root)


def validate_config(
    data: object, schema: type[Schema], source: str, folder: Path = Path(), root: yaml.Node | None = None
) -> Schema:
    """Validate data against `schema`, or raise InputError with a line for each of the first few mistakes.

    `source` names the data in those lines, and the YAML tree `root` gives them line numbers. Relative paths in
    the data start from `folder`.
    """
    try:
        return schema.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        mistakes = error.errors()
        # A list whose items were all refused should not be reported as empty too.
        causes = [mistake for mistake in mistakes if mistake["type"] != "too_short"] or mistakes
        lines = [_describe_mistake(mistake, source, root) for mistake in causes[:MAX_MISTAKES_SHOWN]]
        raise InputError("\n".join(lines)) from None


def _syntax_advice(text: str) -> str:
    """Return advice for a syntax error. Pasted text has faults that the parser's message does not name."""
    if re.match(r"\s*```", text):
        return "Remove the Markdown fence (```) around it."
    if no_break_space := re.search(r"(?m)^[ -]*(?:[\w-]+:)?\xa0", text):
        line = text.count("\n", 0, no_break_space.start()) + 1
        return f"Line {line} has a no-break space, which YAML does not read as a space. Type a plain one."
    return "Indent with spaces, and put quotes around text that holds ': ', '{' or '['."


def _check_events(text: str, path: Path) -> None:
    """Refuse a file that is too deep or too large, before its tree is built, or that loses a "#5" to a comment."""
    lines = text.split("\n")
    nesting = node_count = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            nesting += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            nesting -= 1
        if isinstance(event, yaml.NodeEvent):
            node_count += 1
        if nesting > MAX_NESTING:
            raise InputError(f"{path} is nested more than {MAX_NESTING} levels deep.")
        if node_count > MAX_NODES:
            raise InputError(f"{path} is over the limit of {MAX_NODES:,} values. Split it.")
        # In `text: Ask for room #5`, YAML would drop `#5` as a comment.
        if isinstance(event, yaml.ScalarEvent) and event.value and not event.style and event.end_mark:
            line, column = event.end_mark.line, event.end_mark.column
            if line < len(lines) and re.match(r" #\d", lines[line][column : column + 3]):
                raise InputError(
                    f"{path}, line {line + 1}: YAML reads everything from '#' on as a comment. "
                    "Put quotes around the text, or a space after the '#' if it is a comment."
                )


def _check_expanded_tree(root: yaml.Node, path: Path) -> None:
    """Refuse a tree that has a bad key, or that passes a limit once its aliases are expanded."""
    pending = deque([(root, 1)])
    node_count = 1
    characters = 0
    while pending:
        node, nesting = pending.popleft()
        children = []
        if isinstance(node, yaml.SequenceNode):
            children = node.value
        elif isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value], path)
            children = [child for pair in node.value for child in pair]
        else:
            characters += len(node.value)
        pending += [(child, nesting + 1) for child in children]
        node_count += len(children)
        if node_count > MAX_NODES or characters > MAX_FILE_BYTES or (children and nesting > MAX_NESTING):
            raise InputError(
                f"{path} expands past the limits of {MAX_NODES:,} values, {MAX_FILE_BYTES // 10**6} MB and "
                f"{MAX_NESTING} levels. Use fewer aliases."
            )


def _check_keys(keys: list[yaml.Node], path: Path) -> None:
    """Refuse a key that is no plain name, or that comes twice in one mapping."""
    seen = set()
    for key in keys:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: a key must be a name. Put quotes around text that holds '{{' or '['.")
        if key.value in seen:
            raise InputError(f"{where}: {key.value} is given twice.")
        seen.add(key.value)


def _refuse_traps(root: yaml.Node, text: str, path: Path) -> None:
    """Raise InputError where YAML probably misreads the writer. A `regex: |` block loses its final line break."""
    lines = text.split("\n")
    pending = [root]
    traps: set[YamlTrap] = set()
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            traps.update(traps_in_braces(node))
            for key, value in node.value:
                drop_regex_line_break(key.value, value)
                traps.update(traps_in_value(key.value, value, lines))
                pending.append(value)
    if shown := sorted(traps)[:MAX_MISTAKES_SHOWN]:
        raise InputError("\n".join(f"{path}, line {trap.line}: {trap.message}" for trap in shown))


def _describe_mistake(mistake: ErrorDetails, source: str, root: yaml.Node | None) -> str:
    """Return one of pydantic's errors as a line such as "suite.yaml, line 2: rules[0].check: is missing"."""
    location = list(mistake["loc"])
    cause = mistake.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        location.append(cause.key)
    if cause is not None:
        advice = str(cause)
    else:
        typed = f", not {str(mistake['input'])[:60]!r}" if _PRIVATE_KEYS.isdisjoint(location) else ""
        pydantic_message = f"{mistake['msg'].removeprefix('Input ')}{typed}."
        advice = _ADVICE_BY_ERROR_TYPE.get(mistake["type"], pydantic_message)
    key_path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    line = f", line {_line_of(root, location)}" if root is not None else ""
    return f"{source}{line}: {key_path}: {advice}" if key_path else f"{source}: {advice}"


def _line_of(node: yaml.Node, location: Sequence[int | str]) -> int:
    """Follow a path of keys and indices as far as the tree has it, and return that line, counted from 1."""
    line = node.start_mark.line
    for part in location:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            node = node.value[part]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if canonical_key(key.value) == canonical_key(part):
                    node = value
                    line = key.start_mark.line
                    break
    return line + 1
