"""Loads the Python functions that a suite names, as in checks.py:my_check or my.module:my_check."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest, digest_bytes
from attnprobe_harness.parsing.base import resolve_path, typed_as

Function = Callable[..., object]


def _parse_reference(value: Any, info: ValidationInfo) -> str | Function:
    """Return a function as it is, or a reference such as checks.py:name with its path made absolute."""
    if callable(value):
        return value
    location, _, name = str(value).rpartition(":")
    if not location or not name:
        raise ValueError(f"{value!r} names no function. Write checks.py:my_check or my.module:my_check.")
    if location.endswith(".py"):
        location = str(resolve_path(location, info))
    return f"{location}:{name}"


def _serialize_reference(value: Any) -> str:
    return value if isinstance(value, str) else f"<in memory>:{function_name(value)}"


# This is the type of a field that names a function or, in a suite that is given as a dict, holds one.
FunctionReference = Annotated[
    str | Function,
    PlainValidator(_parse_reference),
    PlainSerializer(_serialize_reference),
    typed_as({"type": "string", "pattern": ".:."}),
]


def function_name(source: str | Function) -> str:
    """Return how a message names the function."""
    return source if isinstance(source, str) else getattr(source, "__name__", "function")


def load_function(source: str | Function, purpose: str) -> Function:
    """Run the file, or import the module, that a reference names, and return its function.

    `purpose` says in an error what the function is for, as in "the check".
    """
    if not isinstance(source, str):
        return source
    location, _, name = source.rpartition(":")
    try:
        is_file = location.endswith(".py")
        namespace = runpy.run_path(location) if is_file else vars(importlib.import_module(location))
    except Exception as error:
        raise InputError(f"Cannot load {purpose} {source}: {error!r}.") from error
    if not callable(namespace.get(name)):
        raise InputError(f"Cannot load {purpose} {source}: {location} has no function {name}.")
    return namespace[name]


def file_fingerprint(source: str | Function, function: Function) -> str | None:
    """Return a hash of the name and the file of a function that `source` names, or None if it is held in memory."""
    if isinstance(source, str):
        location, _, name = source.rpartition(":")
        with suppress(OSError, TypeError):
            file = location if location.endswith(".py") else inspect.getfile(function)
            return digest(name, digest_bytes(Path(file).read_bytes()))
    return None
