"""Finds the suite or the model that a name stands for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnprobe_harness.config.backends import LOGGED
from attnprobe_harness.config.models import ModelEntry, load_models
from attnprobe_harness.config.suite import Suite, SuiteSource, load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.parsing.yaml_file import validate

DATA = Path(__file__).parents[1] / "data"
STANDARD_VERSIONS = ("standard-v1", "standard-v2")
# The file of each suite that has a name. `standard` is the latest version.
BUILT_IN_SUITES = {
    **{name: DATA / f"{name}.yaml" for name in ("builtin", "demo", *STANDARD_VERSIONS)},
    "standard": DATA / f"{STANDARD_VERSIONS[-1]}.yaml",
}


def find_suite(source: SuiteSource | Suite) -> Suite:
    if isinstance(source, Suite):
        return source
    if isinstance(source, str) and source in BUILT_IN_SUITES and not Path(source).is_file():
        source = BUILT_IN_SUITES[source]
    suite = load_suite(source)
    _refuse_unchecked_answers(suite)
    return suite


def _refuse_unchecked_answers(suite: Suite) -> None:
    """`answers` passes any reply to a question that it does not list, so an omission would switch it off."""
    asked = {question for rule in suite.rules for question in (*rule.questions, *rule.counter_questions)}
    asked |= {rule.recall.question for rule in suite.rules if rule.recall}
    for rule in suite.rules:
        recall = [(rule.recall.check, (rule.recall.question,))] if rule.recall else []
        for check, questions in [(rule.check, rule.questions), *recall]:
            if unasked := next((one for one in check.answered_questions if one not in asked), None):
                remedy = suggestion(unasked, sorted(asked)) if asked else "Add it to the rule's questions."
                raise InputError(f"rule {rule.id}: answers lists {unasked!r}, which no rule asks. {remedy}")
            for key in check.required_answers():
                if not questions:
                    raise InputError(f"rule {rule.id}: answers needs questions. Give the rule some.")
                if unlisted := next((one for one in questions if one not in key.answered_questions), None):
                    raise InputError(f"rule {rule.id}: answers lacks {unlisted!r}. Add it, with its answer.")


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


def is_standard(suite: Suite) -> bool:
    """Return whether it is a version of the standard suite, under whatever path.

    Any other suite with such a name is refused, since its scores would be cited as that version's.
    """
    if suite.name not in STANDARD_VERSIONS:
        return False
    if suite != find_suite(BUILT_IN_SUITES[suite.name]):
        raise InputError(f"This suite differs from {suite.name}. Give it a name of its own.")
    return True
