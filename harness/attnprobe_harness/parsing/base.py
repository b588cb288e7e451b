"""The base class and the field types of every configuration schema, and the reading of the files that they name."""

import glob
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetJsonSchemaHandler,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema

from attnprobe_harness.errors import InputError

MAX_NAMES_LISTED = 5
MAX_FILE_BYTES = 200_000_000
MAX_TEXT_CHARACTERS = 10_000_000  # A longer text in a prompt would take minutes to tokenize.

JsonSchema = dict[str, Any]
# Scalars are read as they were typed, so 4821 and true are text too where text is expected.
SCALAR_SCHEMA: JsonSchema = {"type": ["string", "number", "boolean"]}
FILE_REFERENCE_SCHEMA: JsonSchema = {
    "type": "object",
    "properties": {"file": {"type": "string", "description": "The path of a file, relative to this one."}},
    "required": ["file"],
    "additionalProperties": False,
}


class UnknownKeyError(ValueError):
    """A mapping has a key that its schema lacks. The message suggests the nearest valid key."""

    def __init__(self, key: str, valid: Iterable[str]) -> None:
        super().__init__(f"unknown key. {suggestion(key, valid)}")
        self.key = key


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the valid name nearest to a mistyped one, or else lists them all."""
    valid = list(valid)
    close = get_close_matches(name, valid, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(valid)}."


def canonical_key(key: object) -> str:
    """Return a key in lower case, with underscores in place of spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


class ConfigModel(BaseModel):
    """A frozen part of a suite or models file. It forgives how a key is spelled, and refuses an unknown key.

    A key with no value counts as left out. The docstring under a field is what an editor shows for that key.
    """

    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Return the mapping that a short form, such as `filler: prose`, stands for.

        A subclass that has short forms overrides this, and lists them in `config.json_schema.SHORT_FORMS`.
        """
        return value

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: Any) -> Any:
        value = cls.expand(value)
        if not isinstance(value, dict):
            return value
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        normalized = {}
        for typed_key, item in value.items():
            key = canonical_key(typed_key)
            if key not in valid_keys:
                raise UnknownKeyError(str(typed_key), valid_keys)
            if key in normalized:
                raise ValueError(f"{key} is given twice. Keep one.")
            normalized[key] = item
        return {key: item for key, item in normalized.items() if item is not None}

    def as_data(self) -> dict[str, Any]:
        """Return plain data that validates back into an equal model."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def read_text(path: Path) -> str:
    """Return the text of a user's file. Raises InputError if it is too large, unreadable or not UTF-8."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if "\0" in text:  # UTF-16 with no byte order mark decodes as UTF-8 without an error.
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def resolve_path(path: str, info: ValidationInfo) -> Path:
    """Make a path absolute. A relative one starts from the folder of the file that is being validated."""
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / Path(path).expanduser()).absolute()


def resolve_patterns(patterns: Iterable[str], info: ValidationInfo) -> tuple[str, ...]:
    """Make glob patterns absolute, in the same way as `resolve_path`."""
    folder = Path(glob.escape(str(resolve_path(".", info))))
    return tuple(str(folder / Path(pattern).expanduser()) for pattern in patterns)


def referenced_file(value: Any, info: ValidationInfo) -> Path | None:
    """Return the path in a value of the form {file: path}, or None for any other value."""
    if not isinstance(value, dict) or [canonical_key(key) for key in value] != ["file"]:
        return None
    (path,) = value.values()
    return resolve_path(str(path), info)


def matching_files(patterns: Iterable[str], key: str, example: str) -> list[Path]:
    """Return the sorted files that glob patterns match. If one matches none, the error shows `key` and `example`."""
    paths: set[Path] = set()
    for pattern in patterns:
        matches = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        files = {path for path in matches if path.is_file()}
        if not files:
            raise InputError(f"{key}: no file matches {pattern}. Write a pattern such as {example}.")
        paths |= files
    return sorted(paths)


def require_unique(values: Iterable[object], what: str) -> None:
    """Raise ValueError if a value comes twice. `what` names it in the message, as in "the rule id"."""
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{what} {value!r} is given twice. Keep one.")
        seen.add(value)


def typed_as(*forms: JsonSchema) -> WithJsonSchema:
    """Return an annotation that sets a field's JSON Schema to any of `forms`, for a field with its own parser."""
    return WithJsonSchema(forms[0] if len(forms) == 1 else {"anyOf": list(forms)}, mode="validation")


def _read_if_file(value: Any, info: ValidationInfo) -> Any:
    """Replace {file: path} with that file's text."""
    if path := referenced_file(value, info):
        return read_text(path)
    if isinstance(value, dict):
        raise ValueError("expected text or {file: path}. Put quotes around text that holds ': ' or '{'.")
    return value


def _strip_within_limit(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    return text.strip()


def _require_not_empty(text: str) -> str:
    if not text:
        raise ValueError("is empty. Write some text.")
    return text


def _as_list(value: Any) -> Any:
    """Wrap a single item in a list, and drop the empty items of a list."""
    if isinstance(value, list | tuple | range):
        return [item for item in value if item is not None]
    return [value]


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class _ItemOrList(BeforeValidator):
    """A validator of a list field, whose JSON Schema also allows a single item in place of the list."""

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        list_schema = handler(schema)
        return {"anyOf": [list_schema, list_schema["items"]]} if handler.mode == "validation" else list_schema


OneOrMore = _ItemOrList(_as_list)  # This annotation lets a single item stand for a list of one.
AnyCase = BeforeValidator(_lower_case)  # This annotation lets a keyword be typed in any letter case.
# Text is typed in place or given as {file: path}, and loses the white space around it.
TextOrEmpty = Annotated[
    str,
    BeforeValidator(_read_if_file),
    AfterValidator(_strip_within_limit),
    typed_as(SCALAR_SCHEMA, FILE_REFERENCE_SCHEMA),
]
Text = Annotated[TextOrEmpty, AfterValidator(_require_not_empty)]


def first_few(names: Sequence[str]) -> str:
    """Return the first names with commas between them, and "and others" if there are more."""
    return ", ".join(names[:MAX_NAMES_LISTED]) + (" and others" if names[MAX_NAMES_LISTED:] else "")
