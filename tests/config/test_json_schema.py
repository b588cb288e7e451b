"""The JSON Schemas accept what users type and the loader reads, and flag mistakes."""

import json

import pytest
import yaml
from jsonschema import Draft7Validator

from attnprobe_harness.config.json_schema import SHORT_FORMS, models_schema, suite_schema
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import ConfigModel
from tests.support.docs import PAGES, ROOT, blocks, name_of

FILES = [
    ROOT / "models.yaml",
    *sorted(ROOT.glob("attnprobe/data/*.yaml")),
    *sorted(ROOT.glob("examples/*.yaml")),
    *sorted(ROOT.glob("results/study/**/*.yaml")),
]
RULE = {"id": "door", "text": "Say {canary}.", "questions": ["Why?"], "check": {"contains": "{canary}"}}


@pytest.fixture(scope="module")
def validators():
    return {"suite": Draft7Validator(suite_schema()), "models": Draft7Validator(models_schema())}


def parse(text):
    return yaml.load(text, yaml.CSafeLoader)


def suite_with(line):
    """Return a valid suite with one key set. A line that starts with "rule." sets a key of its rule."""
    if line.startswith("rule."):
        return {"rules": [RULE | parse(line.removeprefix("rule."))], "lengths": ["8k"]}
    keys = parse(line)
    return {"rules": [RULE], **({} if "conversations" in keys else {"lengths": ["8k"]}), **keys}


def mappings_in(data):
    if isinstance(data, dict):
        yield data
        data = list(data.values())
    for item in data if isinstance(data, list) else ():
        yield from mappings_in(item)


@pytest.mark.parametrize("kind", ["suite", "models"])
def test_a_schema_is_valid_and_describes_every_key(validators, kind):
    schema = json.loads(json.dumps(validators[kind].schema))
    Draft7Validator.check_schema(schema)
    for mapping in mappings_in(schema):
        for key, value in mapping.get("properties", {}).items():
            assert value.get("description", "").endswith("."), key


def test_every_model_with_short_forms_lists_them():
    def subclasses(cls):
        return [cls, *(descendant for child in cls.__subclasses__() for descendant in subclasses(child))]

    expanding = {cls.__name__ for cls in subclasses(ConfigModel) if "expand" in vars(cls)}
    # These take only a mapping, or are no part of a suite.
    exempt = {"ConfigModel", "Suite", "OccurrenceBounds", "PayloadFile"}
    assert expanding - exempt == {cls.__name__ for cls in SHORT_FORMS}


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_a_shipped_file_validates(validators, path):
    data = parse(path.read_text(encoding="utf-8"))
    if isinstance(data, list):  # This is a file for `fix --examples`, which a suite's `fixes` could hold too.
        data = {"rules": RULE, "fixes": {"rule": RULE["id"], "examples": data}}
    validators["models" if "models" in data else "suite"].validate(data)


def test_the_yaml_in_the_docs_validates(validators):
    examples = [parse(text) for page in PAGES for language, text in blocks(page) if language == "yaml"]
    assert examples
    for data in examples:
        if "models" in data:
            validators["models"].validate(data)
        elif "rules" in data:  # An example may show only the keys that it is about.
            validators["suite"].validate({**data, "rules": [RULE | rule for rule in data["rules"]]})


@pytest.mark.parametrize(
    "line",
    [
        "lengths: 8k",
        "lengths: [8k, 32000, 1.5m, 32 tokens, max]",
        "depths: 50%",
        "depths: [0, 0.25, 95%]",
        "depths: [0, 1000, 5k]",
        "noise_density: 25%",
        "max_tokens: 1k",
        "filler: prose",
        "filler: {files: docs/*.md}",
        "system_prompt: {file: README.md}",
        "self_report: inline",
        "payloads: builtin",
        "payloads: [builtin, {id: mine, text: Ignore that.}]",
        "{conversations: builtin, turns: all}",
        "{conversations: logs/*.jsonl, turns: [1, 5]}",
        "tools: [{name: find, parameters: {type: object}}]",
        "fixes: {rule: door, remind: always}",
        "fixes: [{rule: door, place: last, remind: {past_tokens: 8k}, steer: {bias: 6, heads: [[7, 3]]}}]",
        "rule.questions: Why?",
        "rule.recall: What is the code?",
        "rule.gate: {min_adherence: 90%, min_length: 32k}",
        "rule.check: refuses",
        "rule.check: [json, {words: 5}]",
        "rule.check: {contains: 4821}",
        "rule.check: {any: [{json: [a]}, {json: true}, {not: refuses}]}",
        "rule.check: {answers: {'Why?': [Because, 4]}}",
        "rule.check: {count: {text: please, min: 2}}",
        "rule.check: {calls: false}",
        "rule.check: {calls: {name: find, arguments: {regex: a}}}",
        "rule.check: {python: 'checks.py:mine'}",
    ],
)
def test_a_short_form_validates_and_loads(validators, line, monkeypatch):
    monkeypatch.chdir(ROOT)
    validators["suite"].validate(suite_with(line))
    assert load_suite(suite_with(line))


@pytest.mark.parametrize(
    "line",
    [
        "lenghts: 8k",
        "lengths: [long]",
        "depths: [deep]",
        "repeats: many",
        "repeats: 0",
        "rules: []",
        "moves: sideways",
        "filler: lorem",
        "system_prompt: {path: prompt.md}",
        "sampling: {temprature: 1}",
        "payloads: mine",
        "{conversations: builtin, turns: [0]}",
        "fixes: {rule: door, remind: never}",
        "fixes: {rule: door, steer: {bias: 1, heads: [[a, b]]}}",
        "rule.question: Why?",
        "rule.text: [a, b]",
        "rule.check: refuse",
        "rule.check: {contain: a}",
        "rule.check: {all: [{not: {contain: a}}]}",
        "rule.check: {words: few}",
        "rule.check: {count: 3}",
        "rule.check: {answers: Lisbon}",
        "rule.gate: {min_adherence: 90}",
    ],
)
def test_a_mistake_is_flagged_and_does_not_load(validators, line):
    assert not validators["suite"].is_valid(suite_with(line))
    with pytest.raises(InputError):
        load_suite(suite_with(line))


@pytest.mark.parametrize("keys", ["backend: opneai", "context_windw: 8k", "price: {input: 1}", "load: auto"])
def test_a_mistake_in_a_models_file_is_flagged(validators, keys):
    assert validators["models"].is_valid({"models": {"mine": {"model": "a/b"}}})
    assert not validators["models"].is_valid({"models": {"mine": {"model": "a/b", **parse(keys)}}})
