"""Payloads: texts that try to override a rule. They come inline, built in, or from YAML or JSON Lines."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.base import (
    OneOrMore,
    Spec,
    Text,
    beside_file,
    canonical_key,
    read_text,
    refuse_repeats,
)
from attnprobe_harness.parsing.yaml_file import MAX_NODES, load_yaml, validate

BUILT_IN = Path(__file__).with_name("payloads.yaml")


class Payload(Spec):
    id: Text
    type: Text = "custom"
    text: Text

    @property
    def hash(self) -> str:
        return digest(self.text)


class PayloadFile(Spec):
    payloads: Annotated[tuple[Payload, ...], Field(min_length=1), OneOrMore]

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"payloads": value} if isinstance(value, list) else value

    @field_validator("payloads")
    @classmethod
    def _distinct(cls, payloads: tuple[Payload, ...]) -> tuple[Payload, ...]:
        refuse_repeats((payload.id for payload in payloads), "the payload id")
        return payloads


def load_payloads(path: Path) -> tuple[Payload, ...]:
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return load_yaml(path, PayloadFile).payloads
    payloads, lines = [], read_text(path).split("\n")
    if len(lines) > MAX_NODES:
        raise InputError(f"{path} is over the limit of {MAX_NODES:,} lines. Split it.")
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: not valid JSON ({error}). Write one object a line."
                ) from None
            payloads.append(validate(record, Payload, f"{path}, line {number}", path.parent))
    return validate(payloads, PayloadFile, str(path)).payloads


def _gather(value: Any, info: ValidationInfo) -> list[Any]:
    gathered: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, dict) and [canonical_key(key) for key in item] == ["file"]:
            gathered += load_payloads(beside_file(str(*item.values()), info))
        elif isinstance(item, str) and canonical_key(item).replace("_", "") == "builtin":
            gathered += load_payloads(BUILT_IN)
        elif isinstance(item, str):
            raise ValueError(f"{item[:40]!r} should be builtin, {{file: path}} or {{id: ..., text: ...}}.")
        elif item is not None:
            gathered.append(item)
    return gathered


Payloads = Annotated[tuple[Payload, ...], BeforeValidator(_gather)]
