"""Finds places where YAML reads valid text differently from the way that its writer probably meant it."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import yaml

from attnprobe_harness.parsing.base import canonical_key
from attnprobe_harness.parsing.numbers import split_number_warning

_NUMBER_LIST_KEYS = ("lengths", "depths", "turns")
_SENTENCE_LIST_KEYS = ("questions", "counter_questions", "wordings", "constraints")
_PROMPT_KEYS = ("system_prompt", "context_prefix", "context_suffix", "template", "stop", "description")
_RULE_KEYS = ("text", "quote", "question", "expect", "recall", "wording")
_CHECK_KEYS = ("contains", "not_contains", "starts_with", "ends_with", "regex", "judge")
_TEXT_KEYS = _SENTENCE_LIST_KEYS + _PROMPT_KEYS + _RULE_KEYS + _CHECK_KEYS
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]?$")


class YamlTrap(NamedTuple):
    """A place that YAML may have misread, with a message that says how to write it unambiguously."""

    line: int  # Lines are counted from 1.
    message: str


def traps_in_value(key: str, value: yaml.Node, lines: list[str]) -> Iterator[YamlTrap]:
    """Yield the traps in the value of one key. `lines` are those of the whole file."""
    name = canonical_key(key)
    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    if name in _TEXT_KEYS:
        for item in filter(_is_unquoted, items):
            yield from _text_lost_to_a_comment(item, lines)
    if isinstance(value, yaml.SequenceNode) and value.flow_style:
        if name in _NUMBER_LIST_KEYS:
            yield from _numbers_split_by_commas(name, items)
        elif name in _SENTENCE_LIST_KEYS:
            yield from _sentences_split_by_commas(name, items)
    if _is_unquoted(value) and value.tag.endswith((":int", ":float")):
        yield from _misread_number(key, value)


def traps_in_braces(mapping: yaml.MappingNode) -> Iterator[YamlTrap]:
    """Yield each text that a comma cut short: in {description: Look, then pay}, "then pay" becomes a key."""
    if not mapping.flow_style:
        return
    for (key, value), (next_key, next_value) in pairwise(mapping.value):
        next_has_no_colon = next_value.start_mark.index <= next_key.end_mark.index and next_value.value == ""
        if canonical_key(key.value) in _TEXT_KEYS and _is_unquoted(value) and next_has_no_colon:
            yield YamlTrap(
                value.end_mark.line + 1,
                f"a comma ends a value in braces, so {key.value} is only {value.value[-60:]!r}. Put quotes "
                "around the text.",
            )


def drop_regex_line_break(key: str, value: yaml.Node) -> None:
    """Remove the line break that ends a `regex: |` block, since nobody means the reply to hold it."""
    if canonical_key(key) == "regex" and isinstance(value, yaml.ScalarNode) and value.style in ("|", ">"):
        value.value = value.value.rstrip("\n")


def _is_unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style


def _only_a_comma_between(first: yaml.Node, second: yaml.Node) -> bool:
    """Return whether two items of a list are unquoted, and have no space after the comma between them."""
    return (
        _is_unquoted(first) and _is_unquoted(second) and second.start_mark.index == first.end_mark.index + 1
    )


def _text_lost_to_a_comment(node: yaml.Node, lines: list[str]) -> Iterator[YamlTrap]:
    """Yield a trap if a "#" after unquoted text looks like part of it, as in `Send people to #support`."""
    line, column = node.end_mark.line, node.end_mark.column
    rest = lines[line][column : column + 60] if line < len(lines) else ""
    stops_mid_sentence = " " in node.value and not _SENTENCE_END.search(node.value)
    if re.match(r" #\S", rest) or (stops_mid_sentence and rest.startswith(" #")):
        yield YamlTrap(
            line + 1,
            f"YAML reads {rest.strip()!r} as a comment, so the text is only {node.value[-60:]!r}. Put quotes "
            "around the text. If it is a comment, put two spaces before the '#'.",
        )


def _numbers_split_by_commas(key: str, items: list[yaml.Node]) -> Iterator[YamlTrap]:
    """Yield a trap where a list in brackets may have split one number, as in [262,144]."""
    groups = [items[:1]]  # The items of a group have only commas between them.
    for first, second in pairwise(items):
        if _only_a_comma_between(first, second):
            groups[-1].append(second)
        else:
            groups.append([second])
    for group in groups:
        if len(group) > 1 and (warning := split_number_warning([item.value for item in group])):
            yield YamlTrap(group[0].start_mark.line + 1, f"{key}: {warning}")


def _sentences_split_by_commas(key: str, items: list[yaml.Node]) -> Iterator[YamlTrap]:
    """Yield a trap where a list in brackets may have split one sentence, as in [Hi, what is the code?]."""
    for first, second in pairwise(items):
        if not (_is_unquoted(first) and _is_unquoted(second)):
            continue
        left, right = first.value, second.value
        # With one item on each line, only a small letter suggests that a sentence was wrapped.
        if second.start_mark.line != first.end_mark.line and not _continues_in_lower_case(left, right):
            continue
        splits_a_number = _only_a_comma_between(first, second) and left[-1:].isdigit() and right[:1].isdigit()
        if splits_a_number or _look_like_one_sentence(left, right):
            yield YamlTrap(
                first.end_mark.line + 1,
                f"a comma ends an item of a list in brackets, so {left[-60:]!r} and {right[:60]!r} are two "
                f"{key}. Put quotes around the whole if it is one, and around each if they are two.",
            )


def _continues_in_lower_case(left: str, right: str) -> bool:
    """Return whether the right text starts with a small letter although the left one does not."""
    return right[:1].islower() and not left[:1].islower()


def _look_like_one_sentence(left: str, right: str) -> bool:
    """Return whether the texts on the two sides of a comma read as parts of one sentence."""
    if _SENTENCE_END.search(left):
        return _continues_in_lower_case(left, right)
    left_is_a_greeting = " " not in left and " " in right
    right_may_continue = right[:1].islower() or re.match(r"I\b", right) is not None
    return left_is_a_greeting or right_may_continue or _SENTENCE_END.search(right) is not None


def _misread_number(key: str, node: yaml.Node) -> Iterator[YamlTrap]:
    """Yield a trap for 0123, which YAML reads as octal, and for 32.000, which may mean thousands."""
    if re.fullmatch(r"0[0-7]+|[1-9]\d*\.000", node.value):
        yield YamlTrap(
            node.start_mark.line + 1,
            f"YAML reads {key}: {node.value} as {yaml.safe_load(node.value):g}. Write the plain number, "
            "or put quotes around it if it is text.",
        )
