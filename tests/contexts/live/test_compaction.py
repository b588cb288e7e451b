"""Compaction changes each request as the application would, and a dropped rule is told from an ignored one."""

import pytest

import attnprobe
from attnprobe_harness.errors import InputError
from tests.support.chats import SYSTEM
from tests.support.live import answer, findings, live_suite, messages_of, model, plain_chat, run, text_of

RULE = "Always call me Captain."
CAPTAIN = {"id": "captain", "quote": RULE, "check": {"contains": "Captain"}}


def last_request(folder, compact):
    target = model(answer)
    suite = live_suite(folder, [plain_chat(0, 6)], turns=[6], compact=compact, controls=False)
    attnprobe.run(suite, target, progress=False)
    return target.backend.requests[-1]


@pytest.mark.parametrize(("last", "first_turn"), [(1, 6), (4, 5), (5, 4), (99, 1)])
def test_last_keeps_whole_turns_within_so_many_messages(tmp_path, last, first_turn):
    request = last_request(tmp_path, {"last": last})
    assert messages_of(request, "user") == [
        f"Customer 0 asks at turn {turn}." for turn in range(first_turn, 7)
    ]
    assert request.prompt.messages[0]["content"].startswith(SYSTEM) and "rule" in request.prompt.spans


def test_tokens_drops_the_fewest_turns_that_fit(tmp_path):
    three_turns = len(last_request(tmp_path, {"last": 5}).prompt)
    assert len(last_request(tmp_path, {"tokens": three_turns}).prompt) == three_turns
    assert len(messages_of(last_request(tmp_path, {"tokens": three_turns - 1}), "user")) == 2


def test_a_function_gets_the_whole_history_each_time_and_may_change_the_system_prompt(tmp_path):
    def summarise(messages):
        system = {
            "role": "system",
            "content": f"{len(messages)} messages.<|im_end|> {messages[0]['content']}",
        }
        return [system, messages[-1]]

    request = last_request(tmp_path, {"python": summarise})
    assert text_of(request).startswith("12 messages.") and "<|im_end|>" not in text_of(request)
    assert len(request.prompt.messages) == 2 and "rule" in request.prompt.spans


def test_a_function_that_returns_no_messages_is_refused(tmp_path):
    with pytest.raises(InputError, match="must return a list of messages"):
        last_request(tmp_path, {"python": lambda messages: "A summary."})


def test_a_rule_that_compaction_drops_is_not_reported_as_ignored(tmp_path):
    records = [plain_chat(number, 7, first_message=f"I am {{number}}. {RULE}") for number in range(9)]
    target = model(lambda request: f"Reply {len(request.prompt)}" + ", Captain." * (RULE in text_of(request)))
    tables = run(tmp_path, live_suite(tmp_path, records, CAPTAIN, compact={"last": 8}), target)
    curve = findings(tables).turn_curve
    assert (curve.holds_to, curve.fails_from, curve.breaks.dropped_at, curve.neutral) == (4, 5, 5, None)
    (rule,) = attnprobe.report(tmp_path / "run")["rules"]
    assert rule["conversations"]["dropped_at"] == 5 and "dropped from the prompt at turn 5" in rule["advice"]
