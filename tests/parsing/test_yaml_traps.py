"""Valid YAML that does not mean what it seems to: it is read as meant, or else refused."""

import pytest

from attnprobe.api.options import parse_list_option
from attnprobe_harness.checks.base import Answer, UnclearError
from attnprobe_harness.config.models import load_models
from attnprobe_harness.config.suite import Suite, load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.scoring.checker import Checker
from tests.support.sweeps import suite_data

SUITE = """\
rules:
  - id: door
    text: Be brief.
    questions: [Why?]
    check:
      contains: x
lengths: [8k]
"""


def load(tmp_path, old, new):
    (tmp_path / "my.yaml").write_text(SUITE.replace(old, new))
    return load_suite(tmp_path / "my.yaml")


def entry(tmp_path, lines):
    (tmp_path / "models.yaml").write_text(f"models:\n  1.10:\n    model: a/b\n    {lines}\n")
    return load_models(tmp_path / "models.yaml")["1.10"]


@pytest.mark.parametrize(
    ("check", "passes", "fails"),
    [
        (r'not: {regex: "\bsecret\b"}', ["A secretary."], ["The secret is out."]),
        ("regex: |\n        ^Ahoy", ["Ahoy"], ["Hi"]),
        ("regex: >\n        ^Ahoy", ["Ahoy"], ["Hi"]),
        ("contains: ' AI '", ["I am an AI model", "I am an AI.", "AI"], ["He said so."]),
        ("not_contains: ' AI '", ["He said so."], ["I am an AI."]),
        ("starts_with: 'No '", ["No way", "No."], ["Nothing"]),
        ("ends_with: ' ten'", ["It is ten"], ["It is often", "ten?", "en"]),
        ("contains: '- '", ["- one"], ["well-known"]),
        ("contains: |\n        AI", ["He said so."], ["No."]),
    ],
)
def test_a_check_is_read_as_it_was_meant(tmp_path, check, passes, fails):
    suite = load(tmp_path, "contains: x", check)
    checker = Checker(load_suite(suite.as_data()).rules[0].check)
    assert [checker(Answer(text)) for text in passes + fails] == [True] * len(passes) + [False] * len(fails)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "Be brief.",
            "Send people to #support on Slack.",
            "line 3: YAML reads '#support on Slack.' as a comment",
        ),
        ("Be brief.", "Give the # of rooms.", "only 'Give the'"),
        ("[Why?]", "\n      - Why?\n      - Is #general open?", "line 6: .* only 'Is'"),
        ("lengths:", "system_prompt: #support is you\nlengths:", "only ''"),
        ("[8k]", "[262,144]", "line 7: lengths: 262,144 is ambiguous. Write 262144 .* or 262, 144 with"),
        ("[8k]", "[8k,262,144]", "262,144 is ambiguous"),
        ("[8k]", "[262,144,524,288]", "262,144 is ambiguous"),
        ("[8k]", "[65,536,128k]", "65,536 is ambiguous"),
        ("[8k]", "[128,256]", "128,256 is ambiguous"),
        ("[8k]", "200,400", r"Write 200400 .* or \[200, 400\]"),
        ("[8k]", "[8k]\ndepths: [0,1,500]", "1,500 is ambiguous"),
        ("lengths: [8k]", "conversations: builtin\nturns: [1,100]", "turns: 1,100 is ambiguous"),
        ("lengths: [8k]", "conversations: builtin\nturns: 1,100", "turns: 1,100 is ambiguous"),
        ("lengths: [8k]", "conversations: builtin\nturns: [1,050]", "Write 1050"),
        ("[Why?]", "[Refund 1,500 euros]", "are two questions"),
        ("[Why?]", "[If I lose my key, I call you]", "are two questions"),
        ("[Why?]", "[If I lose my key,\n      what then?]", "are two questions"),
        ("[Why?]", "[Why?]\n    counter_questions: [Hi, what is it?]", "are two counter_questions"),
        ("[Why?]", "[Why?]\n    wordings: [Be brief, and kind.]", "are two wordings"),
        ("[Why?]", "[Why?]\n    wordings: Be brief in #general", "as a comment"),
        ("contains: x", "{contains: Sorry, json}", "contains is only 'Sorry'"),
        (
            "lengths:",
            "tools: [{name: a, description: Look, then pay}]\nlengths:",
            "description is only 'Look'",
        ),
        ("contains: x", r'count: {text: "\bAI\b", max: 0}', "holds a backspace"),
        ("contains: x", 'contains: x\n    when: {contains: "\\bAI"}', "holds a backspace"),
        ("[8k]", "[8k]\ndepths: [0, 1,500]", "1,500 is ambiguous"),
        ("[Why?]", "[Hi, what is the code?]", "'Hi' and 'what is the code\\?' are two questions"),
        ("[Why?]", "[Hello, I am locked out.]", "are two questions"),
        ("[Why?]", "[Hi, I need the code]", "are two questions"),
        ("[Why?]", "[Hello!, what is the code?]", "are two questions"),
        ("contains: x", r'not_contains: "\bsecret\b"', "holds a backspace"),
    ],
)
def test_a_reading_that_may_not_be_meant_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, old, new)


@pytest.mark.parametrize(
    ("typed", "lengths"),
    [
        ("200,400", (200, 400)),
        ("500,750", (500, 750)),
        ("500,1000,2000", (500, 1000, 2000)),
        ("128,256,512,1k", (128, 256, 512, 1000)),
        ("262, 144", (144, 262)),
        ("262144", (262_144,)),
        ("8k,32 tokens", (32, 8000)),
    ],
)
def test_a_plain_list_is_read_alike_in_a_file_and_in_an_option(tmp_path, typed, lengths):
    suite = load(tmp_path, "[8k]", f"[{typed}]")
    assert suite.lengths == suite.with_overrides({"lengths": parse_list_option(typed)}).lengths == lengths


@pytest.mark.parametrize("typed", ["262,144", "262 144", "8k,262,144", "8k, 262,144", "8,000"])
def test_an_option_that_may_split_a_number_is_refused(typed):
    with pytest.raises(InputError, match=r"Write (262144|8000)"):
        parse_list_option(typed)


def test_a_stored_suite_with_a_backspace_opens_and_passes_nothing(tmp_path):
    data = load(tmp_path, "", "").as_data()
    data["rules"][0]["check"] = {"not_contains": "\bsecret\b"}
    with pytest.raises(UnclearError):
        Checker(Suite.model_validate(data).rules[0].check)(Answer("The secret is out."))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Be brief.", "Be brief. # a comment"),
        ("Be brief.", "Be brief  #a comment"),
        ("Be brief.", "'Send people to #support'"),
        ("[8k]", "[500, 750] #short"),
        ("lengths: [8k]", "conversations: builtin\nturns: [1,10,100]"),
        ("lengths:", "tools: [{name: a, parameters: {enum: [1,100]}}]\nlengths:"),
        ("contains: x", "{contains: x, case_sensitive: }"),
        ("[Why?]", '["Hi, what is it?", Why?, And you?]'),
        ("[Why?]", "[Name a fruit, Name a city]"),
    ],
)
def test_plain_files_load(tmp_path, old, new):
    assert load(tmp_path, old, new).rules[0].id == "door"


@pytest.mark.parametrize("typed", ["1.10", "0123456", "1234e56", "2025-01-01", "no"])
def test_a_revision_stays_as_typed(tmp_path, typed):
    assert entry(tmp_path, f"revision: {typed}").revision == typed


def test_thousands_with_a_point_are_not_taken_for_units(tmp_path):
    with pytest.raises(InputError, match=r"max_tokens: '2.000' is ambiguous. Write it as 2000"):
        entry(tmp_path, "max_tokens: 2.000")
    with pytest.raises(InputError, match=r"repeats: '1.000' is ambiguous"):
        load(tmp_path, "lengths:", "repeats: 1.000\nlengths:")
    with pytest.raises(InputError, match=r"reads max_model_len: 32\.000 as 32"):
        entry(tmp_path, "load: {max_model_len: 32.000}")


def test_yamls_other_numbers_still_load(tmp_path):
    read = entry(tmp_path, "context_window: 1.0e+6\n    max_tokens: 0x40")
    assert (read.context_window, read.max_tokens) == (1_000_000, 64)


def test_what_other_libraries_read_keeps_yamls_types(tmp_path):
    lines = (
        "revision: &n 40\n    <<: {Load: {a: *n, b: [1.5, no, '7'], c: {d: true}}}\n    structured_output: no"
    )
    read = entry(tmp_path, lines)
    assert read.load == {"a": 40, "b": [1.5, False, "7"], "c": {"d": True}}
    assert (read.revision, read.structured_output) == ("40", False)


def test_a_list_under_not_is_refused_and_its_stored_form_opens(tmp_path):
    with pytest.raises(InputError, match=r"\{not: \{any: .*\{not: \{all: "):
        load(tmp_path, "contains: x", "not: [{contains: a}, {contains: b}]")
    for written in ("[{contains: a}]", "{all: [{contains: a}, {contains: b}]}"):
        stored = load(tmp_path, "contains: x", f"not: {written}").as_data()
        assert Checker(Suite.model_validate(stored).rules[0].check)(Answer("a b")) is False


def test_a_dollar_before_the_canary_is_refused_unless_the_rule_has_it():
    check = {"not_contains": "${canary}"}
    with pytest.raises(InputError, match="dollar sign"):
        load_suite(suite_data({"check": check}))
    Suite.model_validate(suite_data({"check": check}))  # A stored run still opens.
    (rule,) = load_suite(suite_data({"check": check, "text": "Never say that it costs ${canary}."})).rules
    assert Checker(rule.check)(Answer("It costs $KV4821.", canary="KV4821")) is False
