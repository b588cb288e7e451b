"""What every schema shares: forgiving key spelling, no unknown keys, and text that may come from a file."""

import glob
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from attnprobe_harness.errors import InputError

MAX_FILE_BYTES = 200_000_000
MAX_CHARACTERS = 10_000_000  # of text that goes whole into a prompt, which would take minutes to tokenize


class UnknownKeyError(ValueError):
    def __init__(self, key: str, valid: Iterable[str]) -> None:
        super().__init__(f"unknown key. {suggestion(key, valid)}")
        self.key = key


def suggestion(name: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    close = get_close_matches(name, valid, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(valid)}."


def canonical_key(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


class Spec(BaseModel):
    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )

    @classmethod
    def expand(cls, value: Any) -> Any:
        """A subclass's short forms, as the mapping that they stand for."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, value: Any) -> Any:
        value = cls.expand(value)
        if not isinstance(value, dict):
            return value
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        tidy = {}
        for key, item in value.items():
            name = canonical_key(key)
            if name not in valid:
                raise UnknownKeyError(str(key), valid)
            if name in tidy:
                raise ValueError(f"{name} is given twice. Keep one.")
            tidy[name] = item
        return {name: item for name, item in tidy.items() if item is not None}

    def as_data(self) -> dict[str, Any]:
        """Plain data that validates back into the same spec."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def beside_file(path: str, info: ValidationInfo) -> Path:
    """A path that a file names is relative to that file."""
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / Path(path).expanduser()).absolute()


def patterns_beside_file(patterns: Iterable[str], info: ValidationInfo) -> tuple[str, ...]:
    folder = Path(glob.escape(str(beside_file(".", info))))
    return tuple(str(folder / Path(pattern).expanduser()) for pattern in patterns)


def matching_files(patterns: Iterable[str], key: str, example: str) -> list[Path]:
    paths: set[Path] = set()
    for pattern in patterns:
        matches = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        if not (found := {path for path in matches if path.is_file()}):
            raise InputError(f"{key}: no file matches {pattern}. Write a pattern such as {example}.")
        paths |= found
    return sorted(paths)


def _inline_file(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, dict):
        return value
    if [canonical_key(key) for key in value] != ["file"]:
        raise ValueError("expected text or {file: path}. Put quotes around text that holds ': ' or '{'.")
    return read_text(beside_file(str(*value.values()), info))


def _tidy_text(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"is over the limit of {MAX_CHARACTERS:,} characters.")
    return text.strip()


def _not_blank(text: str) -> str:
    if not text:
        raise ValueError("is empty. Write some text.")
    return text


def _as_list(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [item for item in value if item is not None]
    return [value]


def _tidy_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def refuse_repeats(values: Iterable[object], what: str) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{what} {value!r} is given twice. Keep one.")
        seen.add(value)


OneOrMore = BeforeValidator(_as_list)
AnyCase = BeforeValidator(_tidy_word)
MaybeText = Annotated[str, BeforeValidator(_inline_file), AfterValidator(_tidy_text)]
Text = Annotated[MaybeText, AfterValidator(_not_blank)]
