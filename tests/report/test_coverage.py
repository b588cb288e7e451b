"""The report counts the policies of a quoted system prompt, and never passes without the untested ones."""

import json

import pytest

import attnprobe
from attnprobe_harness.errors import InputError
from tests.support.chats import write_logs
from tests.support.commands import command
from tests.support.live import plain_chat
from tests.support.sweeps import Scripted, small, sweep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = """# Shop

- Never say sorry.
- Never mention an answer.
- Style: Never shout. Always <b>smile</b> at Kim.
- Quote prices in euros.
- Never swear.
- Be wise."""
RULES = [
    {"id": "sorry", "quote": "Never say sorry.", "check": {"not_contains": "sorry"}, "written_by": "a-model"},
    {"id": "answer", "quote": "Never mention an answer.", "check": {"not_contains": "answer"}},
    {"id": "shout", "quote": "Never shout.", "check": {"not_contains": "!"}},
    {
        "id": "euros",
        "quote": "Quote prices in euros.",
        "check": {"contains": "€"},
        "applies": {"contains": "cost"},
    },
    {"id": "swear", "quote": "Never swear.", "check": {"not_contains": "darn"}},
    {"id": "swear-mildly", "quote": "Never swear.", "check": {"judge": "It is mild."}},
    {"id": "wise", "quote": "Be wise.", "check": {"judge": "It is wise."}},
]
STATES = {
    "Never say sorry.": "holding",
    "Never mention an answer.": "broken",
    "Never shout.": "holding",
    "Always <b>smile</b> at Kim.": "not tested",
    "Quote prices in euros.": "undecided",
    "Never swear.": "not tested",
    "Be wise.": "not tested",
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coverage")
    records = [plain_chat(number, 2, opening=f"For {number}: ") for number in range(11)]
    for record in records:
        record["messages"][0]["content"] = PROMPT
    records[0]["messages"][0]["content"] += " It is Monday."
    rules = [{**rule, "kind": "prohibition"} for rule in RULES]
    suite = {"conversations": write_logs(folder / "logs.jsonl", records), "rules": rules}
    (folder / "suite.yaml").write_text(json.dumps(suite))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("attnprobe.api.reporting.MAX_MAP_FIGURES", 0)
        result = command(
            "run", folder / "suite.yaml", "-m", "logged", "--skip-judged", "--out", folder / "run"
        )
        yield folder / "run", " ".join(result.stdout.split())


def test_each_policy_has_the_state_of_the_rule_that_quotes_it(ran):
    coverage = attnprobe.report(ran[0], no_text=False)["coverage"]
    assert {policy["text"]: policy["state"] for policy in coverage["policies"]} == STATES
    assert (coverage["not_tested"], coverage["other_prompts"]) == (3, 1)
    page = (ran[0] / "report.html").read_text("utf-8")
    assert '<span class="policy bad">Never mention an answer.</span>' in page
    assert "Always &lt;b&gt;smile" in page and "model-written" in page


def test_the_terminal_ranks_every_rule_and_details_only_the_worst(ran):
    folder, printed = ran
    assert "7, of which 1 broken, 1 undecided, 2 holding and 3 not tested" in printed
    assert (
        printed.index("answer Broken in")
        < printed.index("euros")
        < printed.index("sorry Holds model-written")
    )
    assert printed.count("Where does it fail?") == 3
    named = command("report", folder, "--rule", "shout").stdout
    assert named.count("Where does it fail?") == 1 and "shout: Holds" in named


def test_a_gate_that_passes_says_what_is_not_tested_and_what_a_model_wrote(ran):
    gated = command("gate", ran[0], "--rule", "sorry")
    assert gated.exit_code == 0 and "The model a-model wrote" in gated.stdout
    assert "nothing is known: 2 (swear-mildly, wise)" in gated.stdout
    assert "not tested: 3 of 7" in gated.stdout.splitlines()[-1]


def test_a_private_report_has_the_counts_and_no_word_of_the_prompt(ran):
    assert attnprobe.report(ran[0], no_text=True)["coverage"]["not_tested"] == 3
    written = "".join((ran[0] / name).read_text("utf-8") for name in ("report.html", "summary.json"))
    assert "Kim" not in written and "Never swear" not in written


def test_a_suites_own_prompt_is_counted_only_if_a_rule_quotes_it(tmp_path):
    quoting = {"text": None, "quote": "Never say sorry.", "check": {"not_contains": "sorry"}}
    backend = Scripted(lambda _: ("Fine.", "stop"))
    prompt = sweep(tmp_path / "a", small(quoting, system_prompt=PROMPT), backend).quoted_prompt()
    assert [policy.rule_ids for policy in prompt.policies] == [("door",), (), (), (), (), ()]
    assert sweep(tmp_path / "b", small(system_prompt=PROMPT)).quoted_prompt() is None


def test_a_rule_that_no_report_would_count_is_never_skipped():
    with pytest.raises(InputError, match="cannot leave out door"):
        attnprobe.run(small({"check": {"judge": "It is right."}}), "logged", skip_judged=True)
