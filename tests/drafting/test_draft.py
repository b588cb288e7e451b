"""`attnprobe draft` with no writer."""

import pytest
import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

import attnprobe
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.policies import find_policies
from tests.support.chats import chat_of, write_logs
from tests.support.commands import command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = """# Booking
- Payment: take one card at most.
- Never say "#1", yes: never.

# Refunds
- Payment: use the first card.
- Be kind.

```
Be kind.
```
"""


def logs_with(folder, prompt):
    record = chat_of(0, 2)
    record["messages"][0]["content"] = prompt
    return write_logs(folder / "logs.jsonl", [record])["file"]


def test_each_policy_gets_a_judges_rule_and_the_command_says_what_is_missing(tmp_path):
    (tmp_path / "prompt.md").write_text(PROMPT)
    out = tmp_path / "suites" / "new.yaml"
    said = command("draft", tmp_path / "prompt.md", "--out", out).stderr
    assert "Questions for 3 of its rules" in said and "A judge" in said and "left out" in said
    assert "# Left out: “Be kind.” The prompt holds these words more than once" in out.read_text("utf-8")
    with pytest.raises(InputError, match="questions"):
        load_suite(out)

    out.write_text(out.read_text("utf-8").replace("questions: []", "questions: Hello"), "utf-8")
    suite = load_suite(out)
    assert [rule.id for rule in suite.rules] == ["booking-payment", "never-say-1-yes", "refunds-payment"]
    assert suite.system_prompt == PROMPT.strip()
    assert "“Refunds”: “Payment: use the first card.”" in suite.rules[2].rubric


@given(
    st.lists(
        st.sampled_from([*"\n\r\t #-:,.'\"\\[]{}&*!|>%\x85\u2028é", "\n\n", "\n- ", "Be kind", "no", "null"])
    )
)
def test_the_file_reads_back_as_the_suite_that_python_gets(tmp_path_factory, pieces):
    prompt = "Start here.\n\n" + "".join(pieces)
    folder = tmp_path_factory.mktemp("draft")
    assume(find_policies(prompt))
    data = attnprobe.draft(logs_with(folder, prompt), out=folder / "suite.yaml")
    suite = load_suite(folder / "suite.yaml")
    assert suite.rules == load_suite(data).rules
    assert all(rule.quote in prompt and rule.kind == "prohibition" for rule in suite.rules)
    assert yaml.safe_load((folder / "suite.yaml").read_text("utf-8"))["conversations"] == {
        "file": "logs.jsonl"
    }


def test_it_never_overwrites_a_file(tmp_path):
    (tmp_path / "prompt.md").write_text(PROMPT)
    with pytest.raises(InputError, match="never overwrites"):
        attnprobe.draft(tmp_path / "prompt.md", out=tmp_path / "prompt.md")
    assert (tmp_path / "prompt.md").read_text() == PROMPT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Only a heading\n\n```\ncode\n```", "no policy"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "has a system prompt"),
        ("".join(f"- Rule {number}.\n" for number in range(1001)), "the limit is 1,000"),
    ],
    ids=["headings", "logs", "too many"],
)
def test_a_file_that_gives_no_suite_is_refused(tmp_path, text, message):
    (tmp_path / "prompt.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        attnprobe.draft(tmp_path / "prompt.txt", out=tmp_path / "suite.yaml")
    assert not (tmp_path / "suite.yaml").exists()
