"""Finds the suite or the model that a name stands for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.schema.base import suggestion
from attnprobe_harness.schema.yaml_file import validate
from attnprobe_harness.spec.backends import LOGGED
from attnprobe_harness.spec.models import ModelEntry, load_models
from attnprobe_harness.spec.suite import Suite, SuiteSource, load_suite

DATA = Path(__file__).parent / "data"
BUILT_IN_SUITES = ("builtin", "demo", "standard")


def find_suite(source: SuiteSource | Suite) -> Suite:
    if isinstance(source, Suite):
        return source
    if isinstance(source, str) and source in BUILT_IN_SUITES and not Path(source).is_file():
        source = DATA / f"{source}.yaml"
    return load_suite(source)


def find_entry(
    model: str | os.PathLike[str] | Mapping[str, Any], models_file: str | os.PathLike[str] | None
) -> tuple[str, ModelEntry]:
    """The model's name and its entry. With no models.yaml here, the one that `init` writes stands in."""
    if isinstance(model, Mapping):
        entry = validate(dict(model), ModelEntry, "model")
        return entry.model, entry
    if models_file is None:
        models_file = "models.yaml" if Path("models.yaml").is_file() else DATA / "models.yaml"
    name, entries = os.fspath(model), load_models(Path(models_file))
    if name in entries:
        return name, entries[name]
    if name == LOGGED and not Path(name, "config.json").is_file():
        return name, ModelEntry(backend=LOGGED, model=LOGGED)
    if "/" not in name and not Path(name).is_dir():
        raise InputError(
            f"{models_file} has no model {name!r}. {suggestion(name, entries)} "
            "A Hugging Face id (owner/name) or a folder works too."
        )
    return name, validate({"model": name}, ModelEntry, "model")
