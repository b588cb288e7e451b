"""Places where YAML reads valid text differently from the way that its writer probably meant it. Each is refused."""

import re
from collections.abc import Iterator
from itertools import pairwise

import yaml

from attnprobe_harness.parsing.base import canonical_key
from attnprobe_harness.parsing.digit_groups import split_number

NUMBER_LISTS = ("lengths", "depths", "turns")
SENTENCE_LISTS = ("questions", "counter_questions", "wordings", "constraints")
TEXT_KEYS = (
    *SENTENCE_LISTS,
    *("text", "quote", "question", "expect", "system_prompt", "context_prefix", "context_suffix", "template"),
    *("contains", "not_contains", "starts_with", "ends_with", "regex", "judge", "recall", "stop"),
    *("wording", "description"),
)
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]?$")

Doubt = tuple[int, str]  # a line, counted from 1, and what may be wrong there


def doubts(key: str, value: yaml.Node, lines: list[str]) -> Iterator[Doubt]:
    """Yield the doubts about the value of one key."""
    name, items = canonical_key(key), value.value if isinstance(value, yaml.SequenceNode) else [value]
    if name in TEXT_KEYS:
        for item in filter(_unquoted, items):
            yield from _lost_to_a_comment(item, lines)
    if isinstance(value, yaml.SequenceNode) and value.flow_style:
        if name in NUMBER_LISTS:
            yield from _split_numbers(name, items)
        elif name in SENTENCE_LISTS:
            yield from _split_sentences(name, items)
    if _unquoted(value) and value.tag.endswith((":int", ":float")):
        yield from _another_number(key, value)


def split_values(mapping: yaml.MappingNode) -> Iterator[Doubt]:
    """In {description: Look, then pay}, YAML takes what follows the comma for a key with no value."""
    for (key, value), (next_key, next_value) in pairwise(mapping.value if mapping.flow_style else ()):
        has_no_colon = next_value.start_mark.index <= next_key.end_mark.index and next_value.value == ""
        if canonical_key(key.value) in TEXT_KEYS and _unquoted(value) and has_no_colon:
            yield (
                value.end_mark.line + 1,
                f"a comma ends a value in braces, so {key.value} is only {value.value[-60:]!r}. Put quotes "
                "around the text.",
            )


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


def _touch(first: yaml.Node, second: yaml.Node) -> bool:
    """Return whether only a comma stands between two unquoted items."""
    return _unquoted(first) and _unquoted(second) and second.start_mark.index == first.end_mark.index + 1


def _split_numbers(key: str, items: list[yaml.Node]) -> Iterator[Doubt]:
    runs = [items[:1]]
    for first, second in pairwise(items):
        if _touch(first, second):
            runs[-1].append(second)
        else:
            runs.append([second])
    for run in runs:
        if len(run) > 1 and (doubt := split_number([item.value for item in run])):
            yield run[0].start_mark.line + 1, f"{key}: {doubt}"


def _split_sentences(key: str, items: list[yaml.Node]) -> Iterator[Doubt]:
    for first, second in pairwise(items):
        if not (_unquoted(first) and _unquoted(second)):
            continue
        one, other = first.value, second.value
        # With one item on each line, only a small letter suggests that a sentence was wrapped.
        if second.start_mark.line != first.end_mark.line and not _goes_on(one, other):
            continue
        in_a_number = _touch(first, second) and one[-1:].isdigit() and other[:1].isdigit()
        if in_a_number or _read_as_one_sentence(one, other):
            yield (
                first.end_mark.line + 1,
                f"a comma ends an item of a list in brackets, so {one[-60:]!r} and {other[:60]!r} are two "
                f"{key}. Put quotes around the whole if it is one, and around each if they are two.",
            )


def _goes_on(one: str, other: str) -> bool:
    return other[:1].islower() and not one[:1].islower()


def _read_as_one_sentence(one: str, other: str) -> bool:
    if _SENTENCE_END.search(one):
        return _goes_on(one, other)
    greeting = " " not in one and " " in other
    may_go_on = other[:1].islower() or re.match(r"I\b", other) is not None
    return greeting or may_go_on or _SENTENCE_END.search(other) is not None


def _another_number(key: str, node: yaml.Node) -> Iterator[Doubt]:
    if re.fullmatch(r"0[0-7]+|[1-9]\d*\.000", node.value):
        yield (
            node.start_mark.line + 1,
            f"YAML reads {key}: {node.value} as {yaml.safe_load(node.value):g}. Write the plain number, "
            "or put quotes around it if it is text.",
        )
