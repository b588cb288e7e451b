from pathlib import Path

import pytest

from attnprobe.api.catalog import DATA, find_entry, find_suite
from attnprobe_harness.config.models import load_models
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.numbers import Depth, parse_depths, parse_lengths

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
    "typed", ["8k", "8K", "8 k", "8000", 8000, "8,000", "8_000", "8 000", "8.0k", "8000 tokens"]
)
def test_lengths_as_people_type_them(typed):
    assert parse_lengths([typed, "MAX"]) == (8000, "max")


@pytest.mark.parametrize("typed", ["25%", "25 %", "0.25", 0.25, ".25", "0,25", "25.0%", "25\u00a0%"])
def test_depths_as_people_type_them(typed):
    assert parse_depths([typed, 0, 1]) == tuple(Depth(value, "share") for value in (0, 0.25, 1))


def test_token_offsets():
    assert parse_depths([0, 50, "1k", "5,000"]) == tuple(
        Depth(value, "tokens") for value in (0, 50, 1000, 5000)
    )
    assert parse_depths(["25 tokens"]) == (Depth(25, "tokens"),)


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


def test_models_are_found_by_name_id_or_folder(tmp_path):
    shipped = Path(__file__).parents[2] / "models.yaml"
    assert load_models(shipped)["qwen3-8b"].chat_template_kwargs == {"enable_thinking": False}
    assert find_entry("smol-135m", shipped)[1].model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert find_entry("owner/name", shipped)[1].model == "owner/name"
    assert find_entry(tmp_path, shipped)[1].model == str(tmp_path.resolve())
    with pytest.raises(InputError, match="Did you mean smol-135m"):
        find_entry("smol135m", shipped)


def test_a_token_in_an_entry_is_refused_without_being_repeated():
    with pytest.raises(InputError, match="HF_TOKEN") as error:
        find_entry({"model": "a/b", "load": {"token": "hf_secret"}}, None)
    assert "hf_secret" not in str(error.value)


@pytest.mark.parametrize(
    "entry",
    [
        {"api_key_env": "sk-live-0123456789"},
        {"api_key_env": ["sk-live-0123456789"]},
        {"api_key": "sk-live-0123456789"},
        {"params": {"api_key": "sk-live-0123456789"}},
        {"base_url": "http://me:sk-live-0123456789@127.0.0.1/v1"},
        {"base_url": "http://127.0.0.1/v1?key=sk-live-0123456789"},
    ],
)
def test_a_key_in_an_entry_is_refused_and_not_repeated(entry):
    with pytest.raises(InputError) as refusal:
        find_entry({"backend": "openai", "model": "m", **entry}, None)
    assert "0123456789" not in str(refusal.value)


@pytest.mark.parametrize(
    "entry", [{"base_url": "http://127.0.0.1/v1"}, {"backend": "openai", "adapter": "a/b"}]
)
def test_a_key_that_the_backend_would_ignore_is_refused(entry):
    with pytest.raises(InputError, match="would have no effect"):
        find_entry({"model": "m", **entry}, None)
