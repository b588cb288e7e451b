"""Finds the suite or the model entry that a name stands for.

A suite is the YAML file of rules to test. An entry is one model's settings in models.yaml.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from attnprobe_harness.config.check import Check
from attnprobe_harness.config.models import LOGGED, ModelEntry, load_models
from attnprobe_harness.config.suite import Suite, SuiteSource, load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.parsing.yaml_file import validate_config

# The suites and the models file that ship with the package are here.
DATA = Path(__file__).parents[1] / "data"
STANDARD_VERSIONS = ("standard-v1", "standard-v2")
# This gives the file of each suite that has a name. `standard` is the latest version.
BUILT_IN_SUITES = {
    **{name: DATA / f"{name}.yaml" for name in ("builtin", "demo", *STANDARD_VERSIONS)},
    "standard": DATA / f"{STANDARD_VERSIONS[-1]}.yaml",
}


def find_suite(source: SuiteSource | Suite) -> Suite:
    """Load a suite from a file, a dict or a built-in name. A file of the same name wins over a built-in suite."""
    if isinstance(source, Suite):
        return source
    if isinstance(source, str) and source in BUILT_IN_SUITES and not Path(source).is_file():
        source = BUILT_IN_SUITES[source]
    suite = load_suite(source)
    _require_complete_answers(suite)
    return suite


def _require_complete_answers(suite: Suite) -> None:
    """Refuse a suite in which an `answers` check does not list exactly the questions that it is given.

    That check passes any reply to a question that it does not list, so an omission would switch it off.
    """
    suite_questions: set[str] = set()
    for rule in suite.rules:
        suite_questions.update(rule.questions, rule.counter_questions)
        if rule.recall:
            suite_questions.add(rule.recall.question)
    for rule in suite.rules:
        _require_answers_match(rule.id, rule.check, rule.questions, suite_questions)
        if rule.recall:
            _require_answers_match(rule.id, rule.recall.check, [rule.recall.question], suite_questions)


def _require_answers_match(
    rule_id: str, check: Check, questions: Sequence[str], suite_questions: Collection[str]
) -> None:
    """Refuse an `answers` check that lists a question which no rule asks, or that omits one of `questions`."""
    for question in check.answered_questions:
        if question not in suite_questions:
            remedy = "Add it to the rule's questions."
            if suite_questions:
                remedy = suggestion(question, sorted(suite_questions))
            raise InputError(f"rule {rule_id}: answers lists {question!r}, which no rule asks. {remedy}")
    for answers in check.required_answers():
        if not questions:
            raise InputError(f"rule {rule_id}: answers needs questions. Give the rule some.")
        for question in questions:
            if question not in answers.answered_questions:
                raise InputError(f"rule {rule_id}: answers lacks {question!r}. Add it, with its answer.")


def is_standard(suite: Suite) -> bool:
    """Return whether the suite is a version of the standard suite, under whatever path.

    Any other suite with such a name is refused, since its scores would be cited as that version's.
    """
    if suite.name not in STANDARD_VERSIONS:
        return False
    if suite != find_suite(BUILT_IN_SUITES[suite.name]):
        raise InputError(f"This suite differs from {suite.name}. Give it a name of its own.")
    return True


def find_entry(
    model: str | os.PathLike[str] | Mapping[str, Any], models_file: str | os.PathLike[str] | None
) -> tuple[str, ModelEntry]:
    """Return the name and the entry for a name in the models file, a Hugging Face id, a folder or a dict.

    The models file is ./models.yaml by default, or the one that `init` writes if there is none.
    """
    if isinstance(model, Mapping):
        entry = validate_config(dict(model), ModelEntry, "model")
        return entry.model, entry
    if models_file is None:
        models_file = "models.yaml" if Path("models.yaml").is_file() else DATA / "models.yaml"
    name = os.fspath(model)
    entries = load_models(Path(models_file))
    if name in entries:
        return name, entries[name]
    if name == LOGGED and not Path(name, "config.json").is_file():
        return name, ModelEntry(backend=LOGGED, model=LOGGED)
    if "/" not in name and not Path(name).is_dir():
        raise InputError(
            f"{models_file} has no model {name!r}. {suggestion(name, entries)} "
            "A Hugging Face id (owner/name) or a folder works too."
        )
    return name, validate_config({"model": name}, ModelEntry, "model")
