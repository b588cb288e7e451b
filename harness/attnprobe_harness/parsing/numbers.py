"""Parses token counts, lengths, depths and shares as people type them. What could mean two things is refused.

A length is a prompt's size in tokens. A depth is where the rule under test stands in the filler, the unrelated text
that makes the prompt long. A share is a fraction from 0 to 1.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import JsonSchema, OneOrMore, require_unique, typed_as

MAX_TOKENS = 2_000_000
MIN_BARE_LENGTH = 65  # A smaller length with no unit more likely means thousands of tokens.
GRID_STEP = 50  # Short lengths tend to be multiples of this, so 200,400 more likely means 200 and 400.

_TOKEN_COUNT = re.compile(
    r"(?P<number>\d+(?:\.\d+)?|\d{1,3}(?:[,_' \u00a0\u202f]\d{3})+)\s*(?P<unit>[km]?)(?:\s*tokens?)?"
)
_SHARE = re.compile(r"(?P<number>\d+(?:[.,]\d+)?|\.\d+)\s*(?P<percent>%?)")
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}

DepthUnit = Literal["share", "tokens"]


@dataclass(frozen=True, order=True, slots=True)
class Depth:
    """A place in the filler: either a share of it from 0 to 1, or an offset in tokens."""

    value: float
    unit: DepthUnit

    def __str__(self) -> str:
        return f"{self.value * 100:.10g}%" if self.unit == "share" else f"{self.value:.0f} tokens"


def parse_token_count(value: Any, limit: float = MAX_TOKENS) -> int:
    """Parse a count such as 8000, 8k, 1.5m or "8,000 tokens". Raises ValueError."""
    match = _TOKEN_COUNT.fullmatch(str(value).strip().lower())
    if match is None:
        raise ValueError(f"{value!r} is not a token count. Write it as 8000 or 8k.")
    number, unit = match["number"], match["unit"]
    if re.match(r"0\d", number):
        raise ValueError(f"{value!r} looks like part of a number that a comma split. Write 8000, not 8,000.")
    if re.fullmatch(r"\d+\.\d{3}", number) and not unit:
        raise ValueError(f"{value!r} is ambiguous. Write it as {number.replace('.', '')} if it is thousands.")
    count = Decimal(re.sub(r"[^\d.]", "", number)) * _UNITS[unit]
    if count != int(count):
        raise ValueError(f"{value!r} is not a whole number of tokens. Write it as 8000 or 8k.")
    if count > limit:
        raise ValueError(f"{value!r} is over the limit of {limit:,} tokens.")
    return int(count)


def parse_token_option(option: str, typed: int | str | None) -> int | None:
    """Parse the token count of an option such as a budget, which has no upper limit. Raises InputError."""
    try:
        return None if typed is None else parse_token_count(typed, limit=math.inf)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def parse_lengths(values: list[Any]) -> tuple[int | Literal["max"], ...]:
    """Parse a list of prompt lengths, and return them in ascending order with "max" last."""
    if not values:
        raise ValueError("is empty. Give lengths such as [8k, 32k].")
    numbers = [value for value in values if str(value).strip().lower() != "max"]
    counts = [_parse_listed_count(value) for value in numbers]
    for value, count in zip(numbers, counts, strict=True):
        if count < MIN_BARE_LENGTH and "token" not in str(value).lower():
            raise ValueError(
                f"{value!r} is ambiguous. Write {count}k, or '{count} tokens' if you mean so few."
            )
    require_unique(counts, "the length")
    has_max = len(numbers) < len(values)
    return (*sorted(counts), "max") if has_max else tuple(sorted(counts))


def parse_depths(values: list[Any]) -> tuple[Depth, ...]:
    """Parse a list of depths, which are all shares or all token offsets, and return them in ascending order.

    A bare whole number takes its unit from the other items, and is refused where they do not settle it.
    """
    if not values:
        raise ValueError("is empty. Give depths such as [0%, 50%, 95%].")
    texts = [str(value).strip().lower() for value in values]
    shares = {text: share for text in texts if (share := _depth_as_share(text)) is not None}
    counts = {text: _parse_listed_count(text) for text in texts if text not in shares}
    if shares:
        for text, count in counts.items():
            if count > 1 or not text.isdigit():  # Only a bare 0 or 1 can be a share too.
                raise ValueError(
                    f"{text!r} is ambiguous beside {next(iter(shares))!r}. Give every depth as a percentage "
                    "(25%), or every depth as a token offset (1000)."
                )
        depths = [Depth(shares[text] if text in shares else float(counts[text]), "share") for text in texts]
    else:
        deepest = max(counts.values())
        if all(text.isdigit() for text in counts) and 0 < deepest <= 100:
            raise ValueError(f"'{deepest}' is ambiguous. Write {deepest}%, or '{deepest} tokens'.")
        depths = [Depth(float(counts[text]), "tokens") for text in texts]
    require_unique(map(str, depths), "the depth")
    return tuple(sorted(depths))


def parse_densities(values: list[Any]) -> tuple[float, ...]:
    """Parse a suite's `noise_density`, the shares of filler sentences that are distractors, in ascending order."""
    if not values:
        raise ValueError("is empty. Give shares such as [0%, 25%].")
    shares = [parse_share(value) for value in values]
    require_unique(shares, "the density")
    return tuple(sorted(shares))


def parse_share(value: Any) -> float:
    """Parse a share such as 25% or 0.25 into a number from 0 to 1. Raises ValueError."""
    # `str` would write a small float with an exponent.
    match = _SHARE.fullmatch(f"{value:.12f}" if isinstance(value, float) else str(value).strip())
    if match is None or _as_fraction(match) > 1:
        raise ValueError(f"{value!r} is not a share. Write it as 25% or 0.25.")
    return float(_as_fraction(match))


def _as_fraction(share: re.Match[str]) -> Decimal:
    return Decimal(share["number"].replace(",", ".")) / (100 if share["percent"] else 1)


def _depth_as_share(text: str) -> float | None:
    """Return a depth as a share, or None if it is written as a token count. Raises ValueError if it is neither."""
    match = _SHARE.fullmatch(text)
    if match is None and not _TOKEN_COUNT.fullmatch(text):
        raise ValueError(f"{text!r} is not a depth. Write it as 25%, 0.25, or a token offset such as 1000.")
    if match is None or text.isdigit() or re.fullmatch(r"[1-9]\d*[.,]\d{3}", text):
        return None
    share = _as_fraction(match)
    if share > 1:
        raise ValueError(f"{text!r} is deeper than the whole prompt. Depths run from 0% to 100%, or 0 to 1.")
    return float(share)


def _parse_listed_count(value: Any) -> int:
    """Parse a token count in a list. A list of one needs no brackets, so 200,400 may be a list that lacks them."""
    first, comma, second = str(value).strip().partition(",")
    if comma and _is_round_pair(first, second):
        raise ValueError(
            f"{value!r} is ambiguous. Write {first}{second} if you mean one number, or [{first}, {second}] if "
            "you mean two."
        )
    return parse_token_count(value)


def split_list(text: str) -> list[str]:
    """Split values that were typed on one line. Raises ValueError where that could split a number."""
    for separator in (",", " "):
        for joined_items in re.findall(rf"\w+(?:{separator}\w+)+", text):
            if warning := split_number_warning(joined_items.split(separator), separator):
                raise ValueError(warning)
    return [item for item in re.split(r"[,;]\s*|\s+(?!tokens?\b|\s)", text.strip()) if item]


def split_number_warning(items: Sequence[str], separator: str = ",") -> str | None:
    """Return a warning if two of the items may be one number with a thousands separator, as 262,144 may be.

    The items were typed with nothing but `separator` between them. Return None if they are plainly separate.
    """
    for first, second in pairwise(items):
        if not re.fullmatch(r"[1-9]\d{0,2},\d{3}( ?tokens?)?", f"{first},{second}", re.IGNORECASE):
            continue
        # In 64,128,256 the commas plainly separate values, but 0,1,500 may still hold 1,500.
        is_in_a_series = len(items) > 2 and len(first) > 1 and _ascends(items)
        # A context window such as 65,536 may stand in an ascending series too.
        is_a_window = int(first + second[:3]) % 1024 == 0
        if is_a_window or not (is_in_a_series or _is_round_pair(first, second)):
            return _describe_ambiguity(first, second, separator)
    return None


def _is_round_pair(first: str, second: str) -> bool:
    """Return whether two items are ascending multiples of `GRID_STEP`, and so look like two lengths."""
    return _ascends([first, second]) and all(
        item.isdecimal() and int(item) % GRID_STEP == 0 for item in (first, second)
    )


def _ascends(items: Sequence[str]) -> bool:
    """Return whether the items ascend. One such as 8k or max counts as larger than any number of three digits."""
    values = [
        int(item) if re.fullmatch(r"\d{1,3}", item) else 1000 + index for index, item in enumerate(items)
    ]
    return all(earlier < later for earlier, later in pairwise(values))


def _describe_ambiguity(first: str, second: str, separator: str) -> str:
    typed = f"{first}{separator}{second}"
    joined = f"{first}{second}"
    if second.startswith("0"):
        return f"{typed} looks like one number that a list splits in two. Write {joined}, not {typed}."
    return (
        f"{typed} is ambiguous. Write {joined} if you mean one number, or {first}, {second} with a space "
        "after the comma if you mean two."
    )


def _refuse_thousands_point(value: Any) -> Any:
    """Refuse a number such as 1.000, which would be read as 1 but may mean a thousand."""
    if re.fullmatch(r"\d+\.000", str(value).strip()):
        raise ValueError(f"{value!r} is ambiguous. Write it as {value.replace('.', '')} if it is thousands.")
    return value


def _serialize_lengths(lengths: tuple[int | str, ...]) -> list[int | str]:
    """Return lengths in a form that `parse_lengths` reads back. A small one needs its unit for that."""
    return [
        f"{length} tokens" if isinstance(length, int) and length < MIN_BARE_LENGTH else length
        for length in lengths
    ]


# These tell an editor roughly what may be typed. The parsers above have the last word.
_COUNT_FORMS: list[JsonSchema] = [
    {"type": "integer", "minimum": 0},
    {"type": "string", "pattern": r"^\d[\d.,_'\s]*[kKmM]?(\s*tokens?)?$"},
]
_SHARE_FORMS: list[JsonSchema] = [
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "string", "pattern": r"^[\d.,]+\s*%?$"},
]

Share = Annotated[float, BeforeValidator(parse_share), typed_as(*_SHARE_FORMS)]
WholeNumber = Annotated[int, BeforeValidator(_refuse_thousands_point)]
TokenCount = Annotated[int, BeforeValidator(parse_token_count), typed_as(*_COUNT_FORMS)]
Lengths = Annotated[
    tuple[int | Literal["max"], ...],
    PlainValidator(parse_lengths),
    typed_as({"type": "array", "items": {"anyOf": [*_COUNT_FORMS, {"const": "max"}]}}),
    OneOrMore,
    PlainSerializer(_serialize_lengths),
]
Densities = Annotated[
    tuple[float, ...],
    PlainValidator(parse_densities),
    typed_as({"type": "array", "items": {"anyOf": _SHARE_FORMS}}),
    OneOrMore,
    PlainSerializer(list),
]
Depths = Annotated[
    tuple[Depth, ...],
    PlainValidator(parse_depths),
    typed_as({"type": "array", "items": {"anyOf": [*_SHARE_FORMS, *_COUNT_FORMS]}}),
    OneOrMore,
    PlainSerializer(lambda depths: [str(depth) for depth in depths]),
]
