"""A conversation reaches each provider in the form that it requires, and is stored under the same ids for all."""

import json

import pytest

from attnprobe import RunStopped
from attnprobe.api.sweep import prepare
from attnprobe_harness.backends.served.history import repaired
from attnprobe_harness.backends.served.openai_chat import NO_REASONING, NO_SIGNATURE
from attnprobe_harness.backends.served.requirements import known_requirements
from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.logs.conversation import NOT_AVAILABLE
from attnprobe_harness.logs.loading import read_logs
from tests.support.chats import REFUNDS, SYSTEM, TOOLS, call, chat_of, chat_suite, write_logs
from tests.support.live import live_suite, plain_chat, with_tools
from tests.support.loopback import Fails
from tests.support.providers import ReasoningAgent, as_response, calls_and_results, history_fault, signature
from tests.support.real_tokenizers import SMOL

LONG_ID = "call_" + "x" * 40


def user(text):
    return {"role": "user", "content": text}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


BROKEN = [
    user("One."),
    call("find_order", "lost"),
    user("Two."),
    call("find_order", "same"),
    result("same", "First."),
    result("lost", "Stray."),
    call("find_order", "same"),
    user("Three."),
    result("same", "Late."),
    call("find_order", LONG_ID),
    result(LONG_ID, "Long."),
    {"role": "assistant", "content": "Done."},
    user("Four."),
]


def test_a_repair_keeps_every_text_and_gives_each_result_to_its_call():
    history = repaired(BROKEN)
    assert [
        (message["role"], message["content"]) for message in history if message["role"] != "assistant"
    ] == [
        ("user", "One."),
        ("tool", NOT_AVAILABLE),
        ("user", "Two."),
        ("tool", "First."),
        ("user", "Stray."),
        ("tool", "Late."),
        ("user", "Three."),
        ("tool", "Long."),
        ("user", "Four."),
    ]
    assert history[:8] == repaired(BROKEN[:6] + BROKEN[6:9])[:8]
    valid = chat_of(0, 4)["messages"]
    assert repaired(valid) == valid


@pytest.mark.parametrize(
    ("settings", "refusals"),
    [({}, 0), ({"backend": "anthropic"}, 0), ({"api": "responses"}, 0), ({"tokenizer": SMOL}, 1)],
)
def test_a_broken_history_is_accepted_by_every_api(server, tmp_path, settings, refusals):
    server.script = lambda call: (
        history_fault(call) or (as_response("No.") if "input" in call.body else "No.")
    )
    record = {"messages": [{"role": "system", "content": SYSTEM}, *BROKEN], "tools": TOOLS}
    suite = chat_suite(tmp_path, [record], {"questions": "Refund me."}, turns=[4], controls=False)
    trials = server.run(suite, concurrency=1, **settings)
    assert set(trials["status"]) == {"ok"}
    assert sum(history_fault(call) is not None for call in server.calls) == refusals
    assert max(sum(kind == "result" for kind, _ in calls_and_results(call)) for call in server.calls) == 4


@pytest.mark.parametrize("provider", ["gemini", "deepseek", "openai", "vllm"])
def test_a_live_conversation_carries_its_reasoning_across_turns_and_a_resume(server, tmp_path, provider):
    server.script = agent = ReasoningAgent(provider)
    seen = []
    suite = live_suite(tmp_path, [with_tools(plain_chat(0, 3))], REFUNDS, turns=[3], controls=False)
    suite |= {
        "ordinary_questions": False,
        "compact": {"python": lambda messages: seen.extend(messages) or messages},
    }
    agent.fails_from = 3
    with pytest.raises(RunStopped):
        server.run(suite, out=tmp_path / "run")
    agent.fails_from = None
    trials = server.run(suite, out=tmp_path / "run")
    assert set(trials["status"]) == {"ok"}
    assert len(agent.answered) == len({json.dumps(call.body) for call in agent.answered}) == 6
    assert {key for message in seen for key in message} == {"role", "content", "tool_calls", "tool_call_id"}


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        (None, [(None, None), (None, None)]),
        (
            "Function call is missing a thought_signature in functionCall parts.",
            [(None, signature("log")), (None, {"google": {"thought_signature": NO_SIGNATURE}})],
        ),
        (
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
            [("Logged thought.", None), (NO_REASONING, None)],
        ),
    ],
)
def test_logged_reasoning_goes_only_to_a_server_that_asks_and_changes_no_id(
    server, tmp_path, refusal, expected
):
    def carried(call):
        replies = [message for message in call.body["messages"] if "tool_calls" in message]
        return [
            (reply.get("reasoning_content"), reply["tool_calls"][0].get("extra_content")) for reply in replies
        ]

    def request_ids():
        plan = prepare(suite, server.entry()).plan
        return [request.id for _, request in build_requests(plan.source, plan.settings, plan.cases)]

    server.script = lambda call: Fails(400, refusal) if refusal and (None, None) in carried(call) else "No."
    record = chat_of(0, 5)
    suite = chat_suite(tmp_path, [record], {"questions": "Refund me."}, turns=[5], controls=False)
    ids_without_reasoning = request_ids()
    reply = next(message for message in record["messages"] if "tool_calls" in message)
    reply["reasoning_content"] = "Logged thought."
    reply["tool_calls"][0]["extra_content"] = signature("log")
    suite = chat_suite(tmp_path, [record], {"questions": "Refund me."}, turns=[5], controls=False)
    assert request_ids() == ids_without_reasoning
    assert set(server.run(suite, concurrency=1)["status"]) == {"ok"}
    assert carried(server.calls[-1]) == expected


@pytest.mark.parametrize(
    ("url", "required"),
    [
        ("https://generativelanguage.googleapis.com/v1beta/openai", {"thought_signatures"}),
        ("https://api.deepseek.com", {"reasoning_content"}),
        ("https://notdeepseek.com/v1", set()),
    ],
)
def test_the_known_hosts_need_no_refusal(url, required):
    assert known_requirements(url, exact=True) == required


def test_parallel_calls_that_are_logged_as_two_replies_each_get_their_own_result(tmp_path):
    function = {"name": "look_up", "arguments": "{}"}
    calls = [{"role": "assistant", "tool_calls": [{"id": name, "function": function}]} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ab"]
    write_logs(tmp_path / "logs.jsonl", [[{"role": "user", "content": "Q"}, *calls, *results]])
    (logged,) = read_logs([tmp_path / "logs.jsonl"]).conversations
    sent = [(message["content"], message.get("tool_call_id")) for message in repaired(logged.messages)]
    assert sent == [("Q", None), ("", None), ("A", "a"), ("", None), ("B", "b")]
