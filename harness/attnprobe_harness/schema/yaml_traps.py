"""Places where YAML reads valid text differently from the way that its writer probably meant it."""

import re
from collections.abc import Iterator
from itertools import pairwise

import yaml

from attnprobe_harness.schema.base import canonical_key

SENTENCE_LISTS = ("questions", "constraints")
TEXT_KEYS = (
    *SENTENCE_LISTS,
    *("text", "quote", "question", "expect", "system_prompt", "context_prefix", "context_suffix", "template"),
    *("contains", "not_contains", "starts_with", "ends_with", "regex", "judge", "recall", "stop"),
)
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]?$")

Doubt = tuple[int, str]  # a line, counted from 1, and what may be wrong there


def doubts(key: str, value: yaml.Node, lines: list[str]) -> Iterator[Doubt]:
    """About the value of one key. A file may rely on YAML's reading, so that stands."""
    name, items = canonical_key(key), value.value if isinstance(value, yaml.SequenceNode) else [value]
    if name in TEXT_KEYS:
        for item in filter(_unquoted, items):
            yield from _lost_to_a_comment(item, lines)
    if isinstance(value, yaml.SequenceNode) and value.flow_style:
        for first, second in pairwise(items):
            if _unquoted(first) and _unquoted(second):
                yield from _split_at_a_comma(name, first, second)
    if _unquoted(value) and value.tag.endswith((":int", ":float")):
        yield from _another_number(key, value)


def drop_final_line_break(key: str, value: yaml.Node) -> None:
    """`regex: |` ends with one, which nobody means the answer to hold."""
    if canonical_key(key) == "regex" and isinstance(value, yaml.ScalarNode) and value.style in ("|", ">"):
        value.value = value.value.rstrip("\n")


def _unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style


def _lost_to_a_comment(node: yaml.Node, lines: list[str]) -> Iterator[Doubt]:
    line, column = node.end_mark.line, node.end_mark.column
    rest = lines[line][column : column + 60] if line < len(lines) else ""
    mid_sentence = " " in node.value and not _SENTENCE_END.search(node.value)
    if re.match(r" #\S", rest) or (mid_sentence and rest.startswith(" #")):
        yield (
            line + 1,
            f"YAML reads {rest.strip()!r} as a comment, so the text is only {node.value[-60:]!r}. Put quotes "
            "around the text. If it is a comment, put two spaces before the '#'.",
        )


def _split_at_a_comma(key: str, first: yaml.Node, second: yaml.Node) -> Iterator[Doubt]:
    line, one, other = first.end_mark.line, first.value, second.value
    if second.start_mark.line != line:
        return
    touching = second.start_mark.column == first.end_mark.column + 1
    if touching and re.fullmatch(r"[1-9]\d{0,2},\d{3}( ?tokens)?", f"{one},{other}"):
        yield (
            line + 1,
            f"{one},{other} is read as two values, {one} and {other}. Write {one}{other} if you mean one, "
            "or put a space after the comma if you mean two.",
        )
    if key in SENTENCE_LISTS and _read_as_one_sentence(one, other):
        yield (
            line + 1,
            f"a comma ends an item of a list in brackets, so {one[-60:]!r} and {other[:60]!r} are two "
            f"{key}. Put quotes around each item.",
        )


def _read_as_one_sentence(one: str, other: str) -> bool:
    if _SENTENCE_END.search(one):
        return other[:1].islower() and not one[:1].islower()
    greeting = " " not in one and " " in other
    return greeting or other[:1].islower() or _SENTENCE_END.search(other) is not None


def _another_number(key: str, node: yaml.Node) -> Iterator[Doubt]:
    if re.fullmatch(r"0[0-7]+|[1-9]\d*\.000", node.value):
        yield (
            node.start_mark.line + 1,
            f"YAML reads {key}: {node.value} as {yaml.safe_load(node.value):g}. Write the plain number, "
            "or put quotes around it if it is text.",
        )
