"""Lengths, depths and noise densities as people type them."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import OneOrMore, refuse_repeats
from attnprobe_harness.parsing.digit_groups import is_round_pair

MAX_TOKENS = 2_000_000
MIN_BARE_LENGTH = 65  # up to 64, a bare number is more likely thousands of tokens

_COUNT = re.compile(
    r"(?P<number>\d+(?:\.\d+)?|\d{1,3}(?:[,_' \u00a0\u202f]\d{3})+)\s*(?P<unit>[km]?)(?:\s*tokens?)?"
)
_SHARE = re.compile(r"(?P<number>\d+(?:[.,]\d+)?|\.\d+)\s*(?P<percent>%?)")
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}

DepthUnit = Literal["share", "tokens"]


@dataclass(frozen=True, order=True, slots=True)
class Depth:
    value: float
    unit: DepthUnit

    def __str__(self) -> str:
        return f"{self.value * 100:.10g}%" if self.unit == "share" else f"{self.value:.0f} tokens"


def parse_count(value: Any, most: float = MAX_TOKENS) -> int:
    text = str(value).strip().lower()
    match = _COUNT.fullmatch(text)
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
    if count > most:
        raise ValueError(f"{value!r} is over the limit of {most:,} tokens.")
    return int(count)


def _not_thousands(value: Any) -> Any:
    if re.fullmatch(r"\d+\.000", str(value).strip()):
        raise ValueError(f"{value!r} is ambiguous. Write it as {value.replace('.', '')} if it is thousands.")
    return value


def _listed_count(value: Any) -> int:
    """A list of one needs no brackets, so 200,400 may be a list that lacks them."""
    first, comma, second = str(value).strip().partition(",")
    if comma and is_round_pair(first, second):
        raise ValueError(
            f"{value!r} is ambiguous. Write {first}{second} if you mean one number, or [{first}, {second}] if "
            "you mean two."
        )
    return parse_count(value)


def parse_lengths(values: list[Any]) -> tuple[int | Literal["max"], ...]:
    if not values:
        raise ValueError("is empty. Give lengths such as [8k, 32k].")
    numbers = [value for value in values if str(value).strip().lower() != "max"]
    counts = [_listed_count(value) for value in numbers]
    for value, count in zip(numbers, counts, strict=True):
        if count < MIN_BARE_LENGTH and "token" not in str(value).lower():
            raise ValueError(
                f"{value!r} is ambiguous. Write {count}k, or '{count} tokens' if you mean so few."
            )
    refuse_repeats(counts, "the length")
    return (*sorted(counts), "max") if len(numbers) < len(values) else tuple(sorted(counts))


def parse_depths(values: list[Any]) -> tuple[Depth, ...]:
    """A bare whole number takes its meaning from its neighbours, and is refused where they leave a doubt."""
    if not values:
        raise ValueError("is empty. Give depths such as [0%, 50%, 95%].")
    texts = [str(value).strip().lower() for value in values]
    shares = {text: share for text in texts if (share := _share(text)) is not None}
    counts = {text: _listed_count(text) for text in texts if text not in shares}
    if shares:
        for text, count in counts.items():
            if count > 1 or not text.isdigit():
                raise ValueError(
                    f"{text!r} is ambiguous beside {next(iter(shares))!r}. Give every depth as a percentage "
                    "(25%), or every depth as a token offset (1000)."
                )
        depths = [Depth(shares[text] if text in shares else float(counts[text]), "share") for text in texts]
    else:
        if all(text.isdigit() for text in counts) and 0 < (deepest := max(counts.values())) <= 100:
            raise ValueError(f"'{deepest}' is ambiguous. Write {deepest}%, or '{deepest} tokens'.")
        depths = [Depth(float(counts[text]), "tokens") for text in texts]
    refuse_repeats(map(str, depths), "the depth")
    return tuple(sorted(depths))


def parse_densities(values: list[Any]) -> tuple[float, ...]:
    if not values:
        raise ValueError("is empty. Give shares such as [0%, 25%].")
    shares = [parse_share(value) for value in values]
    refuse_repeats(shares, "the density")
    return tuple(sorted(shares))


def parse_share(value: Any) -> float:
    # Python writes a small number with an exponent.
    match = _SHARE.fullmatch(f"{value:.12f}" if isinstance(value, float) else str(value).strip())
    if match is None or _fraction(match) > 1:
        raise ValueError(f"{value!r} is not a share. Write it as 25% or 0.25.")
    return float(_fraction(match))


def _fraction(match: re.Match[str]) -> Decimal:
    return Decimal(match["number"].replace(",", ".")) / (100 if match["percent"] else 1)


def _share(text: str) -> float | None:
    """None for a token count."""
    match = _SHARE.fullmatch(text)
    if match is None and not _COUNT.fullmatch(text):
        raise ValueError(f"{text!r} is not a depth. Write it as 25%, 0.25, or a token offset such as 1000.")
    if match is None or text.isdigit() or re.fullmatch(r"[1-9]\d*[.,]\d{3}", text):
        return None
    share = _fraction(match)
    if share > 1:
        raise ValueError(f"{text!r} is deeper than the whole prompt. Depths run from 0% to 100%, or 0 to 1.")
    return float(share)


def _length_data(lengths: tuple[int | str, ...]) -> list[int | str]:
    return [f"{n} tokens" if isinstance(n, int) and n < MIN_BARE_LENGTH else n for n in lengths]


Share = Annotated[float, BeforeValidator(parse_share)]
Whole = Annotated[int, BeforeValidator(_not_thousands)]
TokenCount = Annotated[int, BeforeValidator(parse_count)]
Lengths = Annotated[
    tuple[int | Literal["max"], ...], PlainValidator(parse_lengths), OneOrMore, PlainSerializer(_length_data)
]
Densities = Annotated[tuple[float, ...], PlainValidator(parse_densities), OneOrMore, PlainSerializer(list)]
Depths = Annotated[
    tuple[Depth, ...],
    PlainValidator(parse_depths),
    OneOrMore,
    PlainSerializer(lambda depths: [str(depth) for depth in depths]),
]


def token_count(option: str, typed: int | str | None) -> int | None:
    """Of an option, where it may be far more than one prompt holds."""
    try:
        return None if typed is None else parse_count(typed, most=math.inf)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
