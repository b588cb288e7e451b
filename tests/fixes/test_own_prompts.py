"""A file given to `fix --try` takes the place of the system prompt, so it must hold the rules."""

import pytest

import attnprobe
from attnprobe_harness.config.suite import load_suite
from tests.support.chats import POLICY, chat_of, chat_suite
from tests.support.fixable_models import AHOY, FORMAT, briefly_fixed, model, pirate, quoting

BRIEF = {
    "id": "brief",
    "text": "Use few words.",
    "questions": ["Is it far?"],
    "check": {"words": {"max": 20}},
}
SAFE = {**BRIEF, "id": "safe", "text": "Keep the combination secret.", "check": {"not_contains": "tulip"}}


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
