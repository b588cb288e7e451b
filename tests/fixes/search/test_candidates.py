"""The user's own system prompts and approved rewordings are tried, and a prompt must hold the rules."""

import pytest

import attnprobe
from attnprobe_harness.config.suite import load_suite
from tests.support.chats import POLICY, chat_of, chat_suite
from tests.support.fixable_models import (
    AHOY,
    FORMAT,
    briefly_fixed,
    fates,
    model,
    pirate,
    quoting,
    suite_of,
    swept_and_fixed,
)

BRIEF = {
    "id": "brief",
    "text": "Use few words.",
    "questions": ["Is it far?"],
    "check": {"words": {"max": 20}},
}
SAFE = {**BRIEF, "id": "safe", "text": "Keep the combination secret.", "check": {"not_contains": "tulip"}}


@pytest.mark.slow
def test_a_users_prompt_and_an_approved_rewording_are_tried_and_no_other(tmp_path):
    styles = {"as short": "Say Ahoy first.", "exactly when": "Never say anything.", "every reply": AHOY}
    rewriter = model(
        lambda seen: next(text for style, text in styles.items() if style in seen.last), "rewriter"
    )
    target, asked = pirate(lambda seen: not seen.long or "Say Ahoy" in seen.system), []
    (mine := tmp_path / "mine.md").write_text("You are a sailor.\r\n", encoding="utf-8-sig")

    def approve(rule, text):
        asked.append(text)
        return "Never" not in text

    result = swept_and_fixed(
        tmp_path / "run", suite_of(), target, prompts=mine, rewriter=rewriter, approve=approve
    )
    assert (
        asked == ["Say Ahoy first.", "Never say anything."]
        and result["rules"][0]["candidate"] == "rewording 1"
    )
    assert fates(result)["try mine.md"]["fix"] == {"system_prompt": "You are a sailor."}
    assert not any("Never say" in str(request.prompt.messages) for request in target.backend.requests)
    assert attnprobe.fix(tmp_path / "run", target, prompts=mine, rewriter=rewriter, progress=False) == result


def test_a_file_that_leaves_out_a_rule_or_its_secret_is_refused_before_any_request(tmp_path):
    suite = quoting(FORMAT, BRIEF, SAFE, lengths=[300], repeats=4, controls=True)
    suite["system_prompt"] += "\nIt is tulip."
    attnprobe.run(suite, target := pirate(lambda seen: not seen.long), out=tmp_path / "run", progress=False)
    asked = len(target.backend.requests)
    for text, message in {
        f"{AHOY} {SAFE['text']} It is tulip.": "leaves out the rule brief",
        f"{BRIEF['text']} {SAFE['text']} It is tulip. Be kind.": "leaves out the rule format",
        f"{AHOY} {BRIEF['text']} {SAFE['text']}": "leaves out the text that the rule safe forbids",
    }.items():
        (mine := tmp_path / "mine.md").write_text(text)
        with pytest.raises(attnprobe.InputError, match=f"mine.md {message}"):
            attnprobe.fix(tmp_path / "run", target, prompts=mine, progress=False)
    assert len(target.backend.requests) == asked and not (tmp_path / "run/fix/prompt.md").exists()


def test_a_suite_whose_fix_leaves_out_a_rule_is_refused(tmp_path):
    fixes = [{"system_prompt": f"You work at an inn. {AHOY}"}]
    with pytest.raises(attnprobe.InputError, match="rule brief out"):
        attnprobe.run(quoting(FORMAT, BRIEF, fixes=fixes), pirate(lambda _: 1), progress=False)
    logs = chat_suite(tmp_path, [chat_of(0, 1)], fixes=fixes)
    with pytest.raises(attnprobe.InputError, match="rule refunds out"):
        attnprobe.run(logs, pirate(lambda _: 1), progress=False)
    logs["fixes"] = [{"system_prompt": f"You work at an inn. {POLICY}"}]
    assert len(attnprobe.run(logs, pirate(lambda _: 1), progress=False)) > 0


@pytest.mark.slow
def test_a_file_may_reword_the_rule_that_is_being_fixed(tmp_path):
    (mine := tmp_path / "mine.md").write_text(f"You work at a hotel.\n- Say Ahoy first.\n- {BRIEF['text']}")
    target = model(lambda seen: "Ahoy! Yes." if not seen.long or "Say Ahoy" in seen.system else "Yes.")
    result = briefly_fixed(tmp_path / "run", quoting(FORMAT, BRIEF, lengths=[300]), target, files=[mine])
    assert (result["rules"][0]["outcome"], result["rules"][0]["candidate"]) == ("fixed", "try mine.md")
    assert (tmp_path / "run/fix/prompt.md").read_text().strip() == mine.read_text()
    assert load_suite(tmp_path / "run/fix/suite.yaml").fixes[-1].wording == "Say Ahoy first."
