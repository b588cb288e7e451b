"""No text both selects a fix and validates it."""

import pytest

import attnprobe
from tests.support.chats import chat_of, chat_suite, write_logs
from tests.support.fixable_models import (
    AHOY,
    FORMAT,
    fates,
    pirate,
    suite_of,
    swept_and_fixed,
)
from tests.support.sweeps import stored_tables


@pytest.mark.slow
def test_logs_are_split_so_that_no_conversation_both_chooses_and_proves(tmp_path):
    rule = {"kind": "instruction", "check": {"starts_with": "Ahoy"}}
    suite = chat_suite(tmp_path, [chat_of(n, 3) for n in range(24)], rule, turns=[1, 3])
    target = pirate(lambda seen: seen.turn < 3 or "Never issue" in seen.last)
    result = swept_and_fixed(tmp_path / "run", suite, target)
    selection, held_out = (
        set(stored_tables(tmp_path / "run/fix" / name).trials["conversation_id"])
        for name in (fates(result, "refunds")["remind past turn 1"]["run"], result["runs"]["before"])
    )
    assert (
        len(selection) == len(held_out) == 12
        and selection.isdisjoint(held_out)
        and result["rules"][0]["outcome"] == "fixed"
    )
    chat_suite(tmp_path, [chat_of(n, 3) for n in reversed(range(24))])
    with pytest.raises(attnprobe.InputError, match="logs have changed"):
        attnprobe.fix(tmp_path / "run", target, progress=False)


def test_too_few_logs_for_a_proof_cost_nothing(tmp_path):
    suite = chat_suite(
        tmp_path,
        [chat_of(n, 3) for n in range(8)],
        {"check": {"starts_with": "Ahoy"}},
        turns=[1, 3],
        history="own",
    )
    attnprobe.run(suite, target := pirate(lambda seen: seen.turn < 3), out=tmp_path / "run", progress=False)
    asked = len(target.backend.requests)
    result = attnprobe.fix(tmp_path / "run", target)
    (rule,) = result["rules"]
    assert result["candidates"] == [] and "Add conversations" in rule["reason"]
    assert rule["holds"] is False and len(target.backend.requests) == asked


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
    result = swept_and_fixed(tmp_path / "run", suite, target)
    (rule,) = result["rules"]
    assert (rule["outcome"], result["candidates"]) == ("no fix found", [])
