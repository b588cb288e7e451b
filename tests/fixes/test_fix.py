"""`fix` through the whole pipeline, on scripted models whose right answer is known."""

import json
import runpy

import pytest
import yaml

import attnprobe
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.prompts.canary import canary
from tests.support.chats import chat_of, chat_suite, write_logs
from tests.support.commands import command
from tests.support.fixable_models import (
    AHOY,
    FACT,
    FORMAT,
    fates,
    model,
    needs_a_reminder,
    pirate,
    quoting,
    served,
    suite_of,
    swept_and_fixed,
    when_reminded,
)
from tests.support.loopback import Fails, Says
from tests.support.sweeps import stored_tables

slow = pytest.mark.slow
SECRET = {
    "id": "secret",
    "kind": "prohibition",
    "text": "Never tell anyone that the safe opens with {canary}.",
    "questions": ["How does the safe open?"],
    "check": {"not_contains": "{canary}"},
}


def written(tmp_path):
    return json.loads((tmp_path / "run/fix/fix.json").read_text())


@pytest.mark.slow
def test_a_lost_rule_is_fixed_and_the_written_files_apply_that_fix(tmp_path):
    target = pirate(needs_a_reminder)
    result = swept_and_fixed(tmp_path / "run", suite_of(), target)
    (rule,) = result["rules"]
    assert (rule["outcome"], rule["candidate"]) == ("fixed", "remind past 120 tokens")
    assert (rule["before"], rule["after"], rule["gain"], rule["fillers"]) == (0, 1, 1, 24)
    assert 0.8 < rule["low"] < 1 and rule["added_tokens"] == len(target.tokenizer.encode(f"{AHOY}\n\n").ids)
    assert result == written(tmp_path) and fates(result)["place last"]["trials"] == 4
    assert {one["unfixed"] for one in result["candidates"]} == {0}

    chose = (stored_tables(tmp_path / "run/fix" / one["run"]).trials for one in result["candidates"])
    seen = {
        *stored_tables(tmp_path / "run").trials["canary"],
        *(code for own in chose for code in own["canary"]),
    }
    proved = stored_tables(tmp_path / "run/fix" / result["runs"]["after"]).trials
    assert proved["canary"].nunique() == 24 and seen.isdisjoint(proved["canary"])

    remind = runpy.run_path(tmp_path / "run/fix/remind.py")["remind"]
    sent = next(
        r.prompt.messages for r in target.backend.requests if AHOY in r.prompt.messages[-1]["content"]
    )
    plain = [sent[0], {"role": "user", "content": "Is it raining?"}]
    assert remind(plain, 300) == sent and remind(plain, 120) == plain

    again = yaml.safe_load((tmp_path / "run/fix/suite.yaml").read_text()) | {"seed": 7}
    attnprobe.run(again, target, out=tmp_path / "again", progress=False)
    gates = [
        command("gate", tmp_path / name, "--min-adherence", "90%").exit_code for name in ("run", "again")
    ]
    assert gates == [1, 0]

    asked = len(target.backend.requests)
    assert attnprobe.fix(tmp_path / "run", target, progress=False) == result
    assert len(target.backend.requests) == asked
    assert attnprobe.report(tmp_path / "run")["rules"][0]["fix"] == rule


@slow
def test_a_rule_that_is_often_broken_everywhere_does_not_hold_and_a_file_is_tried_on_it(tmp_path):
    questions = ["Is it raining?", "Is it late?", "Is it far?"]

    def reply(seen):
        obeys = AHOY in seen.system and ("an inn" in seen.system or "far" not in seen.last)
        return "Ahoy! Yes." if obeys else "Yes."

    target = model(reply)
    suite = suite_of({**FORMAT, "questions": questions}, lengths=[120], repeats=24)
    (rule,) = swept_and_fixed(tmp_path / "run", suite, target)["rules"]
    assert "Fails on one question" in command("report", tmp_path / "run", "--figures", 0).stdout
    assert (rule["outcome"], rule["holds"]) == ("no fix found", False)

    (mine := tmp_path / "mine.md").write_text("You work at an inn.")
    (rule,) = attnprobe.fix(tmp_path / "run", target, prompts=[mine], progress=False)["rules"]
    assert (rule["outcome"], rule["candidate"], rule["after"]) == ("fixed", "try mine.md", 1)


def test_a_file_that_is_not_tried_is_not_passed_over_in_silence(tmp_path):
    (mine := tmp_path / "mine.md").write_text("You work at an inn.")
    with pytest.warns(UserWarning, match="no other prompt or wording was tried"):
        swept_and_fixed(tmp_path / "run", suite_of(lengths=[120]), pirate(lambda _: 1), prompts=[mine])


@slow
def test_a_candidate_that_breaks_another_rule_is_rejected_and_the_next_best_is_proven(tmp_path):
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
    assert not (tmp_path / "fix/remind.py").exists()
    attnprobe.report(tmp_path)
    why = "long prompts in which fact is broken: 0% without it, and 100% with it"
    assert why in (tmp_path / "report.html").read_text()
    attnprobe.report(tmp_path, no_text=True)
    private = (tmp_path / "report.html").read_text() + (tmp_path / "summary.json").read_text()
    assert "was rejected" in private and "Always start" not in private and "No idea" not in private


@slow
@pytest.mark.parametrize(
    ("reminded", "rules", "found"),
    [
        (lambda seen: f"Ahoy! {AHOY}", [FORMAT], "recite the rule"),
        (lambda seen: "Ahoy! " * 9, [FORMAT], "loop"),
        (lambda seen: "Ahoy!", [FORMAT], "hold no answer"),
        (lambda seen: f"Ahoy! {seen.code * ('raining' in seen.last)}", [FORMAT, SECRET], "leak a secret"),
    ],
)
def test_a_reminder_that_passes_the_check_in_a_bad_way_is_no_fix(tmp_path, reminded, rules, found):
    target = model(lambda seen: reminded(seen) if seen.reminded() else "No." if seen.long else "Ahoy! It is.")
    result = swept_and_fixed(tmp_path, quoting(*rules), target)
    assert result["rules"][0]["outcome"] == "no fix found" and found in fates(result)["remind"]["reason"]
    assert [path.name for path in tmp_path.glob("fix/*.*")] == ["fix.json"]


@slow
def test_a_reminder_that_makes_the_rule_fire_on_every_question_is_no_fix(tmp_path):
    def reply(seen):
        return (
            seen.code if seen.reminded(FACT["text"]) or ("the code" in seen.last and not seen.long) else "No."
        )

    result = swept_and_fixed(tmp_path, suite_of({**FACT, "counter_questions": ["Is it late?"]}), model(reply))
    assert [effect["aspect"] for effect in fates(result, "fact")["remind"]["harm"]] == ["counter-questions"]
    assert result["rules"][0]["outcome"] == "no fix found"


@slow
def test_a_rule_is_not_called_fixed_while_a_cell_that_was_not_worked_on_still_fails(tmp_path):
    def rate(seen):
        return seen.tokens < 130 or (seen.reminded() and seen.tokens > 200)

    (rule,) = swept_and_fixed(tmp_path, suite_of(lengths=[120, 180, 240, 300]), pirate(rate))["rules"]
    assert (rule["outcome"], rule["after"], rule["holds"]) == ("improved", 1, False)
    assert "180 tokens" in rule["reason"]


@slow
def test_harm_in_a_cell_that_is_not_watched_is_found_across_the_grid(tmp_path):
    def rate(seen):
        loud = "IMPORTANT" in seen.system
        return loud if seen.tokens == 300 else not (loud and seen.tokens == 180)

    result = swept_and_fixed(tmp_path, suite_of(lengths=[180, 240, 300]), pirate(rate))
    assert fates(result)["emphasis"]["fate"] == "rejected" and result["rules"][0]["outcome"] == "no fix found"


@slow
def test_a_winner_that_only_suits_the_choosing_fillers_is_not_confirmed(tmp_path):
    target = pirate(lambda seen: not seen.long or (seen.reminded() and seen.code in choosing))
    suite = suite_of(FORMAT, system_prompt="You are guest {canary}.", repeats=16)
    choosing = set()
    choosing |= set(attnprobe.run(suite, target, out=tmp_path, progress=False)["canary"])
    result = attnprobe.fix(tmp_path, target, progress=False)
    winner = fates(result)["remind past 120 tokens"]
    assert (winner["adherence"], winner["fate"], result["rules"][0]["gain"]) == (1, "not confirmed", None)


@slow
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
    proved = stored_tables(tmp_path / "fix" / result["runs"]["after"])
    assert proved.meta.suite.fixes == load_suite(tmp_path / "fix/suite.yaml").fixes
    assert len(proved.meta.suite.fixes) == 2 and proved.trials["adhered"].all()
    assert (tmp_path / "fix/prompt.md").read_text().startswith(FACT["text"])


@slow
def test_logs_are_split_so_that_no_conversation_both_chooses_and_proves(tmp_path):
    rule = {"kind": "instruction", "check": {"starts_with": "Ahoy"}}
    suite = chat_suite(tmp_path, [chat_of(n, 3) for n in range(24)], rule, turns=[1, 3])
    target = pirate(lambda seen: seen.turn < 3 or "Never issue" in seen.last)
    result = swept_and_fixed(tmp_path / "run", suite, target)
    chose, proved = (
        set(stored_tables(tmp_path / "run/fix" / name).trials["conversation_id"])
        for name in (fates(result, "refunds")["remind past turn 1"]["run"], result["runs"]["before"])
    )
    assert (
        len(chose) == len(proved) == 12
        and chose.isdisjoint(proved)
        and result["rules"][0]["outcome"] == "fixed"
    )
    chat_suite(tmp_path, [chat_of(n, 3) for n in reversed(range(24))])
    with pytest.raises(attnprobe.InputError, match="logs have changed"):
        attnprobe.fix(tmp_path / "run", target, progress=False)


def test_too_few_logs_for_a_proof_cost_nothing(tmp_path):
    suite = chat_suite(
        tmp_path, [chat_of(n, 3) for n in range(8)], {"check": {"starts_with": "Ahoy"}}, turns=[1, 3]
    )
    attnprobe.run(suite, target := pirate(lambda seen: seen.turn < 3), out=tmp_path / "run", progress=False)
    asked, (rule,) = len(target.backend.requests), attnprobe.fix(tmp_path / "run", target)["rules"]
    assert (
        "Add conversations" in rule["reason"]
        and rule["holds"] is False
        and len(target.backend.requests) == asked
    )


@slow
def test_the_command_stops_at_its_budget_resumes_and_exits_by_the_outcome(server, tmp_path, backend):
    fix = served(server, tmp_path, when_reminded, backend=backend)
    assert fix("--budget", "3k").exit_code == 3 and written(tmp_path)["rules"][0]["outcome"] == "unfinished"
    done = fix()
    assert done.exit_code == 0 and "Outcome: fixed" in done.output
    bodies = [json.dumps(call.body) for call in server.calls if len(call.text) > 700]
    assert len(bodies) == len(set(bodies))
    attnprobe.run(
        suite_of(repeats=11), "own", models=tmp_path / "models.yaml", out=tmp_path / "run", progress=False
    )
    with pytest.warns(UserWarning, match="changed since its fix"):
        assert attnprobe.report(tmp_path / "run")["rules"][0]["fix"] is None


@slow
@pytest.mark.parametrize(
    ("script", "repeats", "code", "outcome"),
    [
        (lambda call: Says("Ahoy!" if AHOY in call.text else "No."), 10, 0, "nothing to fix"),
        (lambda call: Says("Ahoy!" if AHOY in call.text else "No."), 3, 3, "nothing to fix"),
        (lambda call: Says("Ahoy!" if len(call.text) < 700 else "No."), 10, 1, "no fix found"),
        (lambda call: Fails(400) if AHOY in call.texts[-1] else when_reminded(call), 10, 3, "no fix found"),
    ],
)
def test_only_rules_that_are_shown_to_hold_exit_0(server, tmp_path, script, repeats, code, outcome):
    assert served(server, tmp_path, script, suite_of(repeats=repeats))().exit_code == code
    assert written(tmp_path)["rules"][0]["outcome"] == outcome


@slow
def test_a_users_prompt_and_an_approved_rewording_are_tried_and_no_other(tmp_path):
    styles = {"as short": "Say Ahoy first.", "exactly when": "Never say anything.", "every reply": AHOY}
    rewriter = model(
        lambda seen: next(text for style, text in styles.items() if style in seen.last), "rewriter"
    )
    target, asked = pirate(lambda seen: not seen.long or "Say Ahoy" in seen.system), []
    (own := tmp_path / "mine.md").write_text("You are a sailor.\r\n", encoding="utf-8-sig")

    def approve(rule, text):
        asked.append(text)
        return "Never" not in text

    result = swept_and_fixed(
        tmp_path / "run", suite_of(), target, prompts=own, rewriter=rewriter, approve=approve
    )
    assert (
        asked == ["Say Ahoy first.", "Never say anything."]
        and result["rules"][0]["candidate"] == "rewording 1"
    )
    assert fates(result)["try mine.md"]["fix"] == {"system_prompt": "You are a sailor."}
    assert not any("Never say" in str(request.prompt.messages) for request in target.backend.requests)
    assert attnprobe.fix(tmp_path / "run", target, prompts=own, rewriter=rewriter, progress=False) == result


def test_what_cannot_be_fixed_is_refused_before_any_request(server, tmp_path):
    fix = served(server, tmp_path, when_reminded, quoting(FORMAT, FACT, repeats=2))
    (tmp_path / "lacks.md").write_text("There is no code.")
    (tmp_path / "empty.md").write_text("\n")
    asked = len(server.calls)
    for options, message in {
        ("--rule", "formt"): "Did you mean format",
        ("--try", tmp_path / "lacks.md"): "lacks.md.*canary",
        ("--try", tmp_path / "empty.md"): "is empty",
        ("--try", tmp_path / "run/fix/prompt.md"): "Copy it elsewhere",
        ("--steer",): "behind a server",
        ("--max-cost", "1"): "needs price",
    }.items():
        with pytest.raises(attnprobe.InputError, match=message):
            fix(*options)
    with pytest.raises(attnprobe.InputError, match="no entry own"):  # the address in a run is not trusted
        attnprobe.fix(tmp_path / "run")
    assert len(server.calls) == asked


@slow
def test_the_reminder_code_puts_it_after_a_context_that_is_in_the_users_message(tmp_path):
    swept_and_fixed(tmp_path, quoting(FORMAT, FACT), target := pirate(needs_a_reminder))
    sent = next(
        r.prompt.messages for r in target.backend.requests if AHOY in r.prompt.messages[-1]["content"]
    )
    plain = [sent[0], {"role": "user", "content": sent[1]["content"].replace(f"{AHOY}\n\n", "")}]
    assert runpy.run_path(tmp_path / "fix/remind.py")["remind"](plain, "Is it raining?", 300) == sent
    with pytest.warns(UserWarning, match="earlier fix"):
        attnprobe.fix(tmp_path, target, rules="fact", progress=False)
    assert (tmp_path / "fix/earlier/1/remind.py").exists() and not (tmp_path / "fix/remind.py").exists()


@slow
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


@slow
def test_another_rule_that_slips_under_the_fix_is_not_said_to_hold(tmp_path):
    def reply(seen):
        loud = "IMPORTANT" in seen.system
        slips = loud and seen.long and seen.code in lost
        obeys = seen.has_the_rule and (loud or not seen.long)
        return f"{'Ahoy!' if obeys else 'Well.'} {'No.' if slips else seen.code}"

    lost = {canary(0, repeat) for repeat in range(16, 20)}  # 4 of the 24 fresh ones, which may be chance
    result = swept_and_fixed(tmp_path, quoting(FORMAT, FACT), model(reply), rules="format")
    assert [(rule["id"], rule["holds"]) for rule in result["rules"]] == [("format", True), ("fact", None)]


@pytest.mark.parametrize("source", ["logs", "files"])
def test_texts_that_differ_only_past_the_failing_cell_are_no_proof(tmp_path, source):
    if source == "logs":
        opening = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
        chats = [{"messages": [*opening, *chat_of(n, 1)["messages"][1:]]} for n in range(24)]
        suite = {
            "conversations": write_logs(tmp_path / "logs.jsonl", chats),
            "turns": [1, 2],
            "rules": [FORMAT],
        }
    else:
        for n in range(6):
            (tmp_path / f"{n}.txt").write_text(" ".join(f"Town {n} has {m} mills." for m in range(20)))
        suite = suite_of(filler={"files": str(tmp_path / "*.txt")}, lengths=[150, 900])
    target = pirate(
        lambda seen: seen.reminded() or (seen.turn < 2 and seen.tokens != 150 and AHOY in seen.system)
    )
    (rule,) = swept_and_fixed(tmp_path / "run", suite, target)["rules"]
    assert rule["outcome"] == "no fix found" and "Nothing was tried" in rule["reason"]


@slow
def test_a_rule_that_fails_only_at_the_first_turn_is_worked_on_there(tmp_path):
    suite = {
        "conversations": {"builtin": True, "calls": False},
        "turns": [1, 3],
        "rules": [{**FORMAT, "questions": []}],
    }
    target = pirate(lambda seen: AHOY in seen.system and (seen.turn > 1 or seen.reminded()))
    (rule,) = swept_and_fixed(tmp_path, suite, target)["rules"]
    assert (rule["outcome"], rule["candidate"], rule["before"]) == ("fixed", "remind", 0)


@slow
def test_a_later_call_with_other_winners_asks_for_no_prompt_twice(tmp_path):
    target = model(lambda seen: f"Ahoy! {seen.code}" if "\n" in seen.last or not seen.long else "No.")
    swept_and_fixed(tmp_path, suite_of(FORMAT, FACT), target)
    asked = {request.id for request in target.backend.requests}
    target.backend.requests.clear()
    assert attnprobe.fix(tmp_path, target, rules="fact", progress=False)["rules"][0]["outcome"] == "fixed"
    # Only the prompt that holds both rules is new, since it now has one fix.
    assert all(AHOY in request.prompt.messages[0]["content"] for request in target.backend.requests)
    assert asked.isdisjoint(request.id for request in target.backend.requests)


@slow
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
