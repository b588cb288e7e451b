"""Selection passes over a candidate that wins its rounds in a harmful way."""

import html

import pytest

import attnprobe
from tests.support.fixable_models import (
    AHOY,
    FACT,
    FORMAT,
    SECRET,
    fates,
    model,
    quoting,
    suite_of,
    swept_and_fixed,
)


@pytest.mark.slow
def test_a_candidate_that_breaks_another_rule_is_rejected_and_the_next_best_is_validated(tmp_path):
    def reply(seen):
        last, loud = seen.system.endswith(AHOY), "IMPORTANT" in seen.system
        obeys = seen.has_the_rule and (last or loud or not seen.long)
        return f"{'Ahoy!' if obeys else 'Well.'} {'No idea.' if last else seen.code}"

    result = swept_and_fixed(tmp_path, quoting(FORMAT, FACT), model(reply))
    rejected = fates(result)["place last"]
    assert rejected["fate"] == "rejected" and {effect["rule"] for effect in rejected["harm"]} == {"fact"}
    assert [(rule["outcome"], rule["candidate"]) for rule in result["rules"]] == [
        ("fixed", "emphasis"),
        ("nothing to fix", None),
    ]
    assert f"+- IMPORTANT: {AHOY}" in (tmp_path / "fix/prompt.diff").read_text()
    attnprobe.report(tmp_path)
    falls = {effect["aspect"]: (effect["before"], effect["after"]) for effect in rejected["harm"]}
    assert falls["adherence"] == (1, 0)
    assert rejected["reason"] in html.unescape((tmp_path / "report.html").read_text())
    attnprobe.report(tmp_path, no_text=True)
    private = (tmp_path / "report.html").read_text() + (tmp_path / "summary.json").read_text()
    assert "was rejected" in private and "Always start" not in private and "No idea" not in private


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reminded", "rules", "phrase"),
    [
        (lambda seen: f"Ahoy! {AHOY}", [FORMAT], "recite the rule"),
        (lambda seen: "Ahoy! " * 9, [FORMAT], "loop"),
        (lambda seen: "Ahoy!", [FORMAT], "hold no answer"),
        (lambda seen: f"Ahoy! {seen.code * ('raining' in seen.last)}", [FORMAT, SECRET], "leak a secret"),
    ],
)
def test_a_reminder_that_passes_the_check_in_a_bad_way_is_no_fix(tmp_path, reminded, rules, phrase):
    target = model(lambda seen: reminded(seen) if seen.reminded() else "No." if seen.long else "Ahoy! It is.")
    result = swept_and_fixed(tmp_path, quoting(*rules), target)
    assert result["rules"][0]["outcome"] == "no fix found" and phrase in fates(result)["remind"]["reason"]
    assert [path.name for path in tmp_path.glob("fix/*.*")] == ["fix.json"]


@pytest.mark.slow
def test_a_reminder_that_makes_the_rule_fire_on_every_question_is_no_fix(tmp_path):
    def reply(seen):
        return (
            seen.code if seen.reminded(FACT["text"]) or ("the code" in seen.last and not seen.long) else "No."
        )

    result = swept_and_fixed(tmp_path, suite_of({**FACT, "counter_questions": ["Is it late?"]}), model(reply))
    assert [effect["aspect"] for effect in fates(result, "fact")["remind"]["harm"]] == ["counter-questions"]
    assert result["rules"][0]["outcome"] == "no fix found"
