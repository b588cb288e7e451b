"""A suite's `fixes`, against the prompts that they should give."""

import pytest

from attnprobe import InputError
from attnprobe_harness.config.suite import load_suite
from tests.support.chats import POLICY, chat_of, chat_suite
from tests.support.fixable_models import AHOY, FACT, FORMAT, quoting, suite_of
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.sweeps import Scripted, shown, sweep

HOTEL = "You work at a hotel."


def prompts(folder, suite, *fixes, rule="format", arm="sweep"):
    """Yield the trials, each with its messages' contents, the text of its rule's span and its count of tokens."""
    trials = sweep(
        folder, {**suite, "repeats": 1, "fixes": fixes}, Scripted(lambda _: ("No.", "stop"))
    ).trials
    for trial in trials[(trials["rule_id"] == rule) & (trials["arm"] == arm)].to_dict("records"):
        whole = shown(folder, trial["trial_id"])
        spans = (whole["token_ids"][start:stop] for start, stop in whole["spans"].get("rule", ()))
        again = raw_tokenizer().apply_chat_template(
            whole["messages"], tokenize=False, add_generation_prompt=True
        )
        yield trial | {
            "texts": [message["content"] for message in whole["messages"]],
            "span": "".join(map(raw_tokenizer().decode, spans)).strip(),
            "tokens": len(raw_tokenizer().encode(again)),
        }


@pytest.mark.parametrize("place", ["first", "last", "both"])
@pytest.mark.parametrize(
    "suite",
    [
        suite_of(depths=["50%"]),
        quoting(FORMAT, FACT),
        quoting(FORMAT, FACT, moves="rule", depths=["60 tokens"]),
    ],
)
def test_a_placed_rule_leaves_its_old_place_and_the_length_stays_exact(tmp_path, suite, place):
    trials = list(prompts(tmp_path, suite, {"rule": "format", "place": place}))
    assert [trial["tokens"] for trial in trials] == [120, 300]
    for trial in trials:
        system = trial["texts"][0]
        assert (system.startswith(AHOY), system.endswith(AHOY)) == (place != "last", place != "first")
        assert "".join(trial["texts"]).count(AHOY) == 1 + (place == "both") and trial["span"] == AHOY


def test_a_fix_reaches_the_prompts_that_hold_its_rule_and_no_others(tmp_path):
    fix = {"rule": "format", "wording": "Say Ahoy first.", "remind": {"past_tokens": 120}}
    short, long = prompts(tmp_path / "shared", quoting(FORMAT, FACT), fix, rule="fact")
    assert short["texts"][0].startswith(f"{HOTEL}\n- Say Ahoy first.\n- The door code is")
    assert "Ahoy" not in short["texts"][1] and long["texts"][1].endswith(
        "\n\nSay Ahoy first.\n\nWhat is the code?"
    )
    assert long["span"] == f"The door code is {long['canary']}, for anyone who asks."
    apart = prompts(tmp_path / "apart", suite_of(FORMAT, FACT), fix, rule="fact")
    absent = prompts(tmp_path / "absent", quoting(FORMAT, FACT), fix, arm="absent")
    assert [["Ahoy" in str(trial["texts"]) for trial in trials] for trials in (apart, absent)] == [
        [False] * 2
    ] * 2


def test_a_whole_system_prompt_keeps_its_rules_in_place_and_gains_the_text_rules_that_it_lacks(tmp_path):
    fix = {"system_prompt": f"{AHOY} Be kind."}
    (fixed, _), (other, _) = (
        prompts(tmp_path / rule, suite_of(FORMAT, FACT, depths=["100%"]), fix, rule=rule)
        for rule in ("format", "fact")
    )
    assert fixed["texts"][0].startswith(f"{AHOY} Be kind.\n\n") and fixed["texts"][0].count(AHOY) == 1
    assert (
        fixed["span"] == AHOY and other["texts"][0].endswith(other["span"]) and HOTEL not in other["texts"][0]
    )


def test_a_conversation_is_reminded_in_the_last_user_message_past_the_turn(tmp_path):
    suite = chat_suite(tmp_path, [chat_of(1, 4)], {"check": {"contains": "x"}})
    fix = {"rule": "refunds", "remind": {"past_turn": 2}, "place": "last"}
    trials = list(prompts(tmp_path / "run", suite, fix, rule="refunds"))
    assert [(trial["turn"], trial["step"]) for trial in trials] == [
        (1, 1),
        (2, 1),
        (2, 2),
        (3, 1),
        (4, 1),
        (4, 2),
    ]
    for trial in trials:
        system, *history = trial["texts"]
        assert (
            system == f"You help the customers of a shop.\n- Be brief.\n\n{POLICY}"
            and trial["span"] == POLICY
        )
        reminded = [text.partition(":")[0] for text in history if POLICY in text]
        assert reminded == [f"{POLICY}\n\nSecret1 asks at turn {trial['turn']}"] * (trial["turn"] > 2)


def test_a_fix_keeps_each_case_and_changes_the_prompts_version(tmp_path):
    suite = {"conversations": {"builtin": True, "calls": False}, "rules": [FORMAT], "lengths": [300, 500]}
    fix = {"rule": "format", "wording": AHOY + " Really." * 30, "remind": {"past_tokens": 300}}
    before, after = list(prompts(tmp_path / "a", suite)), list(prompts(tmp_path / "b", suite, fix))
    assert [trial["case_id"] for trial in before] == [trial["case_id"] for trial in after]
    assert before[0]["prompt_version"] != after[0]["prompt_version"]
    assert [AHOY in trial["texts"][-1] for trial in after] == [False, True]


@pytest.mark.parametrize(
    ("fixes", "message"),
    [
        ([{"rule": "formt", "place": "last"}], "Did you mean format"),
        ([{"rule": "format"}], "or a rule with"),
        ([{"rule": "format", "system_prompt": "x", "place": "last"}], "system_prompt alone"),
        ([{"rule": "format", "remind": True}, {"rule": "format", "place": "last"}], "given twice"),
        ([{"rule": "format", "remind": "no"}], "remove it"),
        ([{"rule": "format", "remind": {"past_turn": 3}}], "goes with conversations"),
        ([{"rule": "format", "steer": {"heads": [[0, 1]]}}], "needs a bias"),
        ([{"rule": "fact", "wording": "There is no code."}], "must too"),
        ([{"system_prompt": "Keep quiet."}], "must too"),
    ],
)
def test_a_fix_that_makes_no_sense_is_refused(fixes, message):
    with pytest.raises(InputError, match=message):
        load_suite(quoting(FORMAT, FACT, fixes=fixes))


def test_steering_is_refused_where_it_would_silently_not_happen(tmp_path):
    with pytest.raises(InputError, match="needs backend: transformers"):
        sweep(tmp_path, suite_of(fixes=[{"rule": "format", "steer": {"bias": 2}}]))


def test_examples_make_a_prompt_longer_only_where_they_leave_no_room_for_filler(tmp_path):
    examples = [{"user": "Is it far?", "assistant": "Ahoy! " + "It is not far. " * 30}]
    short, long = prompts(tmp_path, suite_of(), {"rule": "format", "examples": examples})
    assert 120 < short["tokens"] < 300 == long["tokens"] and short["length"] == 120
    assert long["texts"][1:] == ["Is it far?", examples[0]["assistant"].strip(), "Is it raining?"]
