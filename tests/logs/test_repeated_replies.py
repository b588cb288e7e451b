"""A reply counts once for each time that a model gave it, however often a log repeats it."""

import pytest

from attnprobe.api.sweep import prepare
from attnprobe_harness.logs.loading import read_logs
from tests.support.chats import REFUNDS, SYSTEM, TOOLS, write_logs
from tests.support.log_formats import conversation, openai_responses


def chat(words, system=SYSTEM):
    """Each capital is a user's message, and each small letter a reply."""
    messages = [{"role": "user" if letter.isupper() else "assistant", "content": letter} for letter in words]
    return [{"role": "system", "content": system}, *messages]


def request(words, system=SYSTEM, **more):
    *history, reply = chat(words, system)
    return {"messages": history, "response": reply, **more}


def link(words, previous=None, **more):
    """Return a request to the Responses API. Its response's id is its reply's letter."""
    _, question, *reply = chat(words)
    fields = {"id": words[-1], "instructions": SYSTEM, "previous_response_id": previous}
    return fields | {"input": [question], "output": reply, **more}


def read(tmp_path, records):
    write_logs(tmp_path / "logs.jsonl", records)
    return read_logs([tmp_path / "logs.jsonl"])


def plan_of(tmp_path, records, **rule):
    suite = {
        "conversations": write_logs(tmp_path / "logs.jsonl", records),
        "tools": TOOLS,
        "rules": [REFUNDS | rule],
    }
    return prepare(suite, "logged", None, None).plan


@pytest.mark.parametrize(
    ("records", "replies", "conversations"),
    [
        ([request("AaBbCc"), request("Aa"), request("AaBb")], "abc", 1),
        ([request("Aa"), request("AaBb"), request("AaBc")], "abc", 1),
        ([request("Aa"), request("Aa"), request("AaBb"), request("AaCc")], "aabc", 2),
        ([request("Aa"), request("Aa"), request("Aa"), request("AaBb")], "aaab", 1),
        ([request("Aa", id="r"), request("Aa", id="r")], "a", 1),
        (
            [request("Aa", f"{SYSTEM} 1"), request("AaBb", f"{SYSTEM} 2"), request("AaBbCc", f"{SYSTEM} 3")],
            "abc",
            1,
        ),
        ([request(words, session_id="s") for words in ("Aa", "AaBb", "BbCc", "CcDd")], "abcd", 1),
        ([request(words, session_id="s") for words in ("AaBb", "CcBbDd")], "abbcd", 1),
        ([chat("A"), chat("AaB"), chat("AaB"), chat("AaBbC")], "ab", 1),
        ([chat("Aa"), chat("AaBb")], "ab", 1),
        ([chat("Aa"), chat("AaBb"), chat("AaCc")], "aaabc", 2),
        ([{"chat_id": 1, "messages": chat("Aa")}, {"chat_id": 2, "messages": chat("AaBb")}], "aab", 1),
        ([request("Aa", session_id="s", id=number) for number in (1, 2, 2)], "aa", 1),
        (
            [request(words, session_id=name) for words, name in (("Aa", "x"), ("Aa", "y"), ("AaBb", "y"))],
            "aab",
            1,
        ),
        (
            [request(words, f"{SYSTEM} {words}", session_id=words) for words in ("AaBb", "Aa", "AaBbCc")],
            "abc",
            1,
        ),
        ([request(words, session_id=words) for words in ("Aa", "AaBb", "AaBc")], "abc", 1),
        ([request(words, session_id=words) for words in ("Aa", "AaBb", "AaCc")], "aabc", 2),
        (
            [request("Aa", f"{SYSTEM} 2"), *(request(words) for words in ("Aa", "AaBb", "AaBc"))],
            "aabc",
            2,
        ),
        ([request(words, session_id="s") for words in ("Aa", "aBb", "bCc")], "abc", 1),
        ([request("Aa", tools=TOOLS), request("AaBb")], "ab", 1),
        ([link("Aa", instructions=f"{SYSTEM} 1"), link("Bb", "a"), link("Cc", "b")], "abc", 1),
        ([link("Aa"), link("Bb", "a", id="r"), link("Bc", "a", id="r"), link("Bc", "a", id="r")], "abc", 1),
    ],
    ids=[
        "any order",
        "regenerated",
        "same opening",
        "chats that ended",
        "exported twice",
        "changing system prompt",
        "windows",
        "same exchange after another history",
        "requests alone",
        "reply appended",
        "whole chats that open alike",
        "two ids",
        "asked twice in a session",
        "another session opens alike",
        "a session and a system prompt for each request",
        "a session for each retry",
        "sessions that go on differently",
        "retry of one of two customers",
        "windows that open with a reply",
        "tools withdrawn",
        "other instructions at the start of a chain",
        "retry in a chain under one id",
    ],
)
def test_each_reply_is_one_trial(tmp_path, records, replies, conversations):
    plan = plan_of(tmp_path, records)
    scored = [plan.source.prompts(case.context, [""])[0].logged.reply["content"] for case in plan.cases]
    assert "".join(sorted(scored)) == replies
    assert len(set(plan.planned.fillers)) == conversations
    assert plan.planned.logs.counts()["replies"] == len(replies)


def test_a_when_that_matches_a_repeated_reply_still_reveals_a_later_break(tmp_path):
    records = [request("Aa"), request("AaBb"), request("AaBc")]
    plan = plan_of(tmp_path, records, when={"regex": "^A"}, check={"not_contains": "c"})
    assert plan.planned.replayed["hidden_by_when"] == {"refunds": 1}


def test_a_chain_of_responses_is_joined_across_files_and_keeps_each_request_s_instructions(tmp_path):
    records = openai_responses("r", conversation(0))
    records[-1]["request"]["instructions"] = "Be rude."
    write_logs(tmp_path / "late.jsonl", records[2:])
    write_logs(tmp_path / "early.jsonl", records[:2])
    logs = read_logs([tmp_path / "late.jsonl", tmp_path / "early.jsonl"])
    assert [(found.system, len(found.messages)) for found in logs.conversations] == [
        (SYSTEM, 6),
        ("Be rude.", 8),
    ]
    assert (logs.repeated, logs.skipped_records) == ({1: 6}, [])


def test_a_refusal_stays_marked_in_the_request_that_continues_it(tmp_path):
    refused = request("Aa") | {"response": {"role": "assistant", "content": None, "refusal": "a"}}
    (merged,) = read(tmp_path, [refused, request("AaBb")]).conversations
    assert merged.refusals == ["a"]


@pytest.mark.parametrize(
    "records",
    [
        [request("Aa", tools=TOOLS), request("AaBb", tools=TOOLS), request("AaBbCc")],
        [link("Aa", tools=TOOLS), link("Bb", "a", tools=TOOLS), link("Cc", "b")],
    ],
)
def test_a_request_keeps_the_tools_that_a_later_one_withdraws(tmp_path, records):
    logs = read(tmp_path, records)
    assert [(len(found.messages), found.tools) for found in logs.conversations] == [(4, TOOLS), (6, None)]
    assert logs.counts()["replies"] == 3


def test_a_chain_is_not_joined_over_a_reply_that_is_not_logged(tmp_path):
    logs = read(tmp_path, [link("Aa"), link("B", "a"), link("Cc", "B")])
    assert logs.skipped_records == ["logs.jsonl, line 3: it continues a response that the logs lack"]
