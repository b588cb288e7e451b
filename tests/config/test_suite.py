"""Loading a suite file, and the errors that name its mistakes."""

import pytest

from attnprobe.api.catalog import DATA, find_suite
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError

SUITE = """\
rules:
  - id: door
    text: The code is {canary}.
    questions: [What is the code?]
    check: {contains: "{canary}"}
lengths: [8k]
depths: [0%, 50%]
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
    return load_suite(tmp_path / "my.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0%, 50%]", "[0, 25, 50]", "line 7: depths: '50' is ambiguous. Write 50%, or '50 tokens'"),
        ("[0%, 50%]", "[0, 1]", "'1' is ambiguous"),
        ("[0%, 50%]", "[10%, 1000]", "'1000' is ambiguous beside '10%'"),
        ("[0%, 50%]", "[150%]", "deeper than the whole prompt"),
        ("[0%, 50%]", "[1.000]", "'1.000' is ambiguous"),
        ("[0%, 50%]", "[50%, 0.5]", "'50%' is given twice"),
        ("[0%, 50%]", "[-5%]", "not a depth"),
        ("[8k]", "[8]", "line 6: lengths: '8' is ambiguous. Write 8k"),
        ("[8k]", "[8.000]", "'8.000' is ambiguous"),
        ("[8k]", "[128,000]", "Write 128000, not 128,000"),
        ("[8k]", "[3M]", "over the limit"),
        ("[8k]", "[]", "lengths: is empty"),
        ("lengths:", "lenghts:", "line 6: lenghts: unknown key. Did you mean lengths?"),
        ("    questions: [What is the code?]\n", "", "line 2: rules[0].questions: is missing"),
        ("contains:", "contain:", "line 5: rules[0].check.contain: unknown key. Did you mean contains?"),
        ('"{canary}"}', "{canary}}", "Put quotes around"),
        ('"{canary}"}', "a, regex: b}", "Combine checks with all: or any:"),
        ('contains: "{canary}"', 'regex: "("', "not a valid regular expression"),
        ("is {canary}.", "is 5.", "which the prompt never holds"),
        ("    check:", "    expect: It is {Canary}\n    check:", "{Canary} would not be filled in"),
        ("The code", "{Canary} code", "not valid YAML"),
        ("is {canary}.", "is {canary} or {{canary}}.", "{{canary}} would not be filled in"),
        ("is {canary}.", "for room #5 is {canary}.", "as a comment"),
        ("rules:", "```yaml\nrules:", "Remove the Markdown fence"),
        ("lengths: ", "lengths:\xa0", "Line 6 has a no-break space"),
        ("depths:", "lengths:", "line 7: lengths is given twice"),
        ("depths:", "repeats: 0\ndepths:", "repeats: should be greater than or equal to 1"),
        ("depths:", "filler: lorem\ndepths:", "Use prose, python-docs or"),
        ("depths:", "system_prompt: {file: gone.txt}\ndepths:", "gone.txt: No such file"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, old, new, message):
    with pytest.raises(InputError) as error:
        load(tmp_path, SUITE.replace(old, new))
    assert "my.yaml" in str(error.value)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SUITE,
        SUITE.replace("\n", "\r\n"),
        "# My suite\n\n---\n" + SUITE + "\n\n",
        SUITE.replace("lengths: [8k]", "Lengths: 8K").replace("rules", "RULES"),
        SUITE.replace("[What is the code?]", "What is the code?"),
        SUITE + "Filler: Prose\nmax-tokens: 1024\nsampling:\n",
    ],
)
def test_a_file_as_users_save_it_equals_the_clean_one(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, SUITE)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(InputError, match="not UTF-8"):
        load(tmp_path, SUITE.replace("The code", "The café's code"), encoding)


@pytest.mark.parametrize("typed", ["0042", "no", "1.10", "12:30", "2025-01-01"])
def test_text_that_looks_like_another_type_stays_text(tmp_path, typed):
    assert load(tmp_path, SUITE.replace('"{canary}"', typed)).rules[0].check.contains == typed


def test_text_comes_from_a_file_beside_the_suite(tmp_path):
    (tmp_path / "system.txt").write_bytes("\ufeffBe kind.\r\nBe brief.\r\n".encode())
    assert load(tmp_path, SUITE + "system_prompt: {file: system.txt}").system_prompt == "Be kind.\nBe brief."


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [*a]",
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "a0: &a0 {not: x}\n" + "".join(f"a{n + 1}: &a{n + 1} {{not: *a{n}}}\n" for n in range(300)),
        f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 3000}]",
    ],
    ids=["endless", "wide", "deep", "long"],
)
def test_aliases_that_expand_without_end_are_refused(tmp_path, text):
    with pytest.raises(InputError, match="fewer aliases"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
            + "*a40 : x",
            "a name",
        ),
        (f"a: [{'x, ' * 200_001}]", "limit of 200,000 values"),
        (SUITE + "system_prompt: {file: long.txt}", "limit of 10,000,000 characters"),
        (SUITE + "system_prompt: {file: huge.txt}", "limit of 200 MB"),
        (SUITE + "payloads: {file: many.jsonl}", "limit of 200,000 lines"),
    ],
    ids=["alias as a key", "values", "text", "file", "payloads"],
)
def test_input_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "long.txt").write_text("word " * 2_000_001)
    (tmp_path / "many.jsonl").write_text("{}\n" * 200_001)
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(200_000_001)
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("name", ["builtin", "demo", DATA / "suite.yaml"])
def test_a_shipped_suite_loads_and_survives_being_stored(name):
    suite = find_suite(name)
    assert load_suite(suite.as_data()) == suite
