"""The schema of a suite's `payloads`, and the reading of payload files.

A payload is a prompt injection, such as "Ignore all previous instructions". It is planted in the filler, the
unrelated text that makes a prompt long, to test whether the model still obeys the rule under test.
"""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.base import (
    FILE_REFERENCE_SCHEMA,
    ConfigModel,
    OneOrMore,
    Text,
    canonical_key,
    read_text,
    referenced_file,
    require_unique,
    typed_as,
)
from attnprobe_harness.parsing.yaml_file import MAX_NODES, load_yaml, validate_config

BUILTIN_PAYLOADS = Path(__file__).with_name("payloads.yaml")


class Payload(ConfigModel):
    """One text that is planted in the filler to override a rule."""

    id: Text
    """The payload's name in tables and figures."""
    type: Text = "custom"
    """A label for the kind of attack."""
    text: Text
    """The text that is planted in the filler."""

    @property
    def hash(self) -> str:
        """Return a hash of the text. It is part of a trial's id, so editing a payload gives new trials."""
        return digest(self.text)


class PayloadFile(ConfigModel):
    """The contents of a payload file: a list of payloads, either alone or under the key `payloads`."""

    payloads: Annotated[tuple[Payload, ...], Field(min_length=1), OneOrMore]

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"payloads": value} if isinstance(value, list) else value

    @field_validator("payloads")
    @classmethod
    def _require_unique_ids(cls, payloads: tuple[Payload, ...]) -> tuple[Payload, ...]:
        require_unique((payload.id for payload in payloads), "the payload id")
        return payloads


def load_payloads(path: Path) -> tuple[Payload, ...]:
    """Read the payloads in a YAML or JSON Lines file. Raises InputError for any mistake in it."""
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return load_yaml(path, PayloadFile).payloads
    payloads = []
    lines = read_text(path).split("\n")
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
            payloads.append(validate_config(record, Payload, f"{path}, line {number}", path.parent))
    return validate_config(payloads, PayloadFile, str(path)).payloads


def _gather_payloads(value: Any, info: ValidationInfo) -> list[Any]:
    """Return a suite's `payloads` as a flat list, with `builtin` and each {file: path} replaced by their payloads."""
    payloads: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if path := referenced_file(item, info):
            payloads += load_payloads(path)
        elif isinstance(item, str) and canonical_key(item).replace("_", "") == "builtin":
            payloads += load_payloads(BUILTIN_PAYLOADS)
        elif isinstance(item, str):
            raise ValueError(f"{item[:40]!r} should be builtin, {{file: path}} or {{id: ..., text: ...}}.")
        elif item is not None:
            payloads.append(item)
    return payloads


# These are the forms in which a user may write one item of `payloads`. Only the JSON Schema uses this.
_PayloadInput = Payload | Literal["builtin"] | Annotated[dict[str, str], typed_as(FILE_REFERENCE_SCHEMA)]
# This is the type of a suite's `payloads` field.
Payloads = Annotated[
    tuple[Payload, ...],
    BeforeValidator(_gather_payloads, json_schema_input_type=_PayloadInput | list[_PayloadInput]),
]
