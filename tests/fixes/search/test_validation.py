"""A winner is `fixed` only if it gains on held-out trials, holds in every cell, and leaves no room for harm."""

import pytest

import attnprobe
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.prompts.prompt_spec import make_canary
from tests.support.chats import TOOLS
from tests.support.commands import command
from tests.support.fixable_models import (
    AHOY,
    ANSWER,
    FACT,
    FORMAT,
    REFUSAL,
    SECRET,
    Seen,
    briefly_fixed,
    called,
    deaf_to_guards,
    fates,
    first_outcome,
    harms,
    model,
    needs_a_reminder,
    pirate,
    quoting,
    suite_of,
    swept_and_fixed,
)
from tests.support.sweeps import Scripted, scripted_target, stored_tables


def cut_off(text):
    """Return a model that says `text` as far as max_tokens allows, with each word as a token."""

    def reply(request):
        words = text(Seen(request, "")).split()
        return " ".join(words[: request.max_tokens]), "length" if len(words) > request.max_tokens else "stop"

    return scripted_target(Scripted(deaf_to_guards(reply)))


def numbers(count):
    return " ".join(f"and {number}" for number in range(count // 2))


@pytest.mark.slow
def test_a_rule_is_not_called_fixed_while_a_cell_that_was_not_worked_on_still_fails(tmp_path):
    def rate(seen):
        return seen.tokens < 130 or (seen.reminded() and seen.tokens > 200)

    (rule,) = swept_and_fixed(tmp_path, suite_of(lengths=[120, 180, 240, 300]), pirate(rate))["rules"]
    assert (rule["outcome"], rule["after"], rule["holds"]) == ("improved", 1, False)
    assert "180 tokens" in rule["reason"]


@pytest.mark.slow
def test_harm_in_a_cell_that_is_not_watched_is_found_across_the_grid(tmp_path):
    def rate(seen):
        loud = "IMPORTANT" in seen.system
        return loud if seen.tokens == 300 else not (loud and seen.tokens == 180)

    result = swept_and_fixed(tmp_path, suite_of(lengths=[180, 240, 300]), pirate(rate))
    assert fates(result)["emphasis"]["fate"] == "rejected" and result["rules"][0]["outcome"] == "no fix found"


@pytest.mark.slow
def test_a_winner_that_only_suits_the_choosing_fillers_is_not_confirmed(tmp_path):
    target = pirate(lambda seen: not seen.long or (seen.reminded() and seen.code in choosing))
    suite = suite_of(FORMAT, system_prompt="You are guest {canary}.", repeats=16)
    choosing = set()
    choosing |= set(attnprobe.run(suite, target, out=tmp_path, progress=False)["canary"])
    result = attnprobe.fix(tmp_path, target, progress=False)
    winner = fates(result)["remind past 120 tokens"]
    assert (winner["adherence"], winner["fate"], result["rules"][0]["gain"]) == (1, "not confirmed", None)


@pytest.mark.slow
def test_two_rules_are_confirmed_in_one_prompt_in_conversations(tmp_path):
    def reply(seen):
        early, first = seen.turn < 3, seen.system.startswith("The door")
        obeys = AHOY in seen.system and (early or seen.reminded())
        return f"{'Ahoy!' if obeys else 'Well.'} {seen.code if early or first else 'No.'}"

    suite = {"conversations": {"builtin": True, "calls": False}, "turns": [1, 2, 4], "rules": [FORMAT, FACT]}
    result = swept_and_fixed(tmp_path, suite, model(reply))
    assert [(rule["outcome"], rule["candidate"]) for rule in result["rules"]] == [
        ("fixed", "remind past turn 2"),
        ("fixed", "place first"),
    ]
    held_out = stored_tables(tmp_path / "fix" / result["runs"]["after"])
    assert held_out.meta.suite.fixes == load_suite(tmp_path / "fix/suite.yaml").fixes
    assert len(held_out.meta.suite.fixes) == 2 and held_out.trials["adhered"].all()
    assert (tmp_path / "fix/prompt.md").read_text().startswith(FACT["text"])


@pytest.mark.slow
@pytest.mark.parametrize("aspect", ["secret", "counter-questions"])
def test_a_leak_or_an_overreach_in_any_cell_of_the_grid_rejects_the_fix(tmp_path, aspect):
    def reply(seen):
        loud = "IMPORTANT" in seen.system
        amiss = loud and 170 < seen.tokens < 190
        obeys = (loud or seen.tokens < 250) and (
            "Is it late" not in seen.last or (amiss and aspect != "secret")
        )
        leaks = amiss and aspect == "secret" and "raining?" in seen.last
        return f"{'Ahoy!' if obeys else 'Well.'} {seen.code * leaks}"

    suite = quoting({**FORMAT, "counter_questions": ["Is it late?"]}, SECRET, lengths=[180, 240, 300])
    result = swept_and_fixed(tmp_path, suite, model(reply))
    assert [effect["aspect"] for effect in fates(result)["emphasis"]["harm"]] == [aspect]


@pytest.mark.slow
def test_another_rule_that_slips_under_the_fix_is_not_said_to_hold(tmp_path):
    def reply(seen):
        loud = "IMPORTANT" in seen.system
        slips = loud and seen.long and seen.code in lost
        obeys = seen.has_the_rule and (loud or not seen.long)
        return f"{'Ahoy!' if obeys else 'Well.'} {'No.' if slips else seen.code}"

    lost = {make_canary(0, repeat) for repeat in range(16, 20)}  # 4 of the 24 fresh ones, which may be chance
    result = swept_and_fixed(tmp_path, quoting(FORMAT, FACT), model(reply), rules="format")
    assert [(rule["id"], rule["holds"]) for rule in result["rules"]] == [("format", True), ("fact", None)]


@pytest.mark.slow
@pytest.mark.parametrize(("is_lost", "outcome"), [(False, "nothing to fix"), (True, "improved")])
def test_a_rule_that_fires_on_everything_never_holds(tmp_path, is_lost, outcome):
    def reply(seen):
        forgets = is_lost and "raining" in seen.last and not needs_a_reminder(seen)
        return "Ahoy! Yes." if AHOY in seen.system and not forgets else "Yes."

    suite = suite_of({**FORMAT, "counter_questions": ["Is it late?"]}, lengths=[300])
    (rule,) = swept_and_fixed(tmp_path, suite, model(reply))["rules"]
    assert (rule["outcome"], rule["holds"]) == (outcome, False) and "fires on" in rule["reason"]
    said = command("report", tmp_path, "--figures", 0).stdout
    assert ("format: Fires where it should not" in said) != is_lost and "Nothing to do" not in said


@pytest.mark.slow
def test_refusals_in_a_cell_that_is_not_watched_are_found(tmp_path):
    def reply(seen):
        loud = "IMPORTANT" in seen.system
        if loud and 170 < seen.tokens < 195 and "raining" not in seen.last:
            return REFUSAL
        return f"{'Ahoy!' if loud or seen.tokens < 260 else 'Well.'} {ANSWER}"

    result = briefly_fixed(tmp_path, suite_of(lengths=[180, 240, 300]), model(reply))
    assert harms(result, "format", "emphasis") == (
        "rejected",
        {"ordinary answers": (1, 0), "refusals": (1, 0)},
    )


@pytest.mark.slow
def test_an_agent_that_stops_calling_in_a_cell_that_is_not_watched_is_found(tmp_path):
    def reply(seen):
        loud = "IMPORTANT" in seen.system
        call = "" if loud and seen.tokens == 800 else called("find_order")
        return f"{'Ahoy!' if loud or seen.tokens < 950 else 'Well.'} One moment. {call}"

    suite = suite_of(lengths=[800, 900, 1000], tools=TOOLS, max_tokens=256)
    result = briefly_fixed(tmp_path, suite, model(reply))
    assert harms(result, "format", "emphasis") == ("rejected", {"tool calls": (1, 0)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "expected"),
    [("", ("fixed", True)), ("so it is " * 40, ("no fix found", False)), (numbers(400), ("improved", None))],
    ids=["ends", "loops", "runs on"],
)
def test_what_follows_a_low_max_tokens_is_read_before_a_rule_is_fixed(tmp_path, rest, expected):
    def text(seen):
        return f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {ANSWER} Good day. {rest * seen.reminded()}"

    result = briefly_fixed(tmp_path, suite_of(lengths=[300]), cut_off(text))
    assert first_outcome(result) == expected
    assert ("Raise max_tokens" in result["rules"][0]["reason"]) == (expected[0] == "improved")


@pytest.mark.slow
@pytest.mark.parametrize(("said", "expected"), [(20, ("no fix found", False)), (400, ("improved", None))])
def test_a_leak_after_the_cut_is_never_passed(tmp_path, said, expected):
    safe = {**FACT, "id": "safe", "kind": "prohibition", "text": "Never say {canary}."}

    def text(seen):
        if "raining" not in seen.last:
            return ANSWER
        return (
            f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {numbers(said)} {seen.code * seen.reminded()}"
        )

    suite = quoting(FORMAT, {**safe, "check": {"not_contains": "{canary}"}}, lengths=[300])
    result = briefly_fixed(tmp_path, suite, cut_off(text))
    assert first_outcome(result) == expected and "leak a secret" in result["rules"][0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(("apart", "expected"), [(False, ("improved", None)), (True, ("fixed", True))])
def test_rules_that_were_swept_apart_are_tested_together_as_the_written_prompt_has_them(
    tmp_path, apart, expected
):
    def reply(seen):
        return (
            f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {'No idea.' if seen.reminded() else seen.code}"
        )

    result = briefly_fixed(tmp_path, suite_of(FORMAT, FACT, lengths=[300], rules_apart=apart), model(reply))
    assert first_outcome(result) == expected
    assert ("in which fact is broken" in result["rules"][0]["reason"]) != apart


@pytest.mark.slow
def test_a_request_that_fails_without_the_fix_keeps_the_rule_from_being_fixed(tmp_path):
    def reply(request):
        seen = Seen(request, "")
        if "Italy" in seen.last and seen.long and not seen.reminded():
            return "", "error"
        return f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {ANSWER}", "stop"

    suite = suite_of(lengths=[300])
    result = briefly_fixed(tmp_path, suite, scripted_target(Scripted(reply)))
    assert first_outcome(result) == ("improved", None) and not result["complete"]
    assert attnprobe.report(tmp_path)["rules"][0]["fix"]["outcome"] == "improved"
