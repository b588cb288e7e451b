"""OpenAI's Responses API: when it is spoken, and how its replies are read."""

import json

import pytest

import attnprobe
from attnprobe import InputError
from attnprobe_harness.backends.served.failures import classify, status_in_body
from attnprobe_harness.backends.served.openai_responses import OpenAIResponses
from attnprobe_harness.backends.served.provider import reply_ending
from attnprobe_harness.config.models import ModelEntry
from tests.support.chats import TOOLS
from tests.support.commands import command
from tests.support.loopback import HONEST, Fails
from tests.support.providers import USE_RESPONSES, as_response
from tests.support.sweeps import small, stored_tables

ONE_TRIAL = {"depths": "0%", "controls": False}
CALL = {"type": "function_call", "call_id": "call_1", "name": "issue_refund", "arguments": '{"order": "A"}'}


def refuses_tools_in_chat(call):
    if call.path == "/v1/responses":
        return as_response(CALL)
    return Fails(400, USE_RESPONSES) if "tools" in call.body else "No."


def test_tools_go_to_the_responses_api_once_chat_completions_has_refused_them(server, tmp_path):
    server.script = refuses_tools_in_chat
    suite = small({"check": {"not": {"calls": "issue_refund"}}}, tools=TOOLS, **ONE_TRIAL)
    params = {"reasoning_effort": "low", "max_output_tokens": 999}
    trials = server.run(suite, out=tmp_path, params=params)
    assert trials["adhered"].tolist() == [False] * len(trials)
    assert [call.path for call in server.calls] == ["/v1/chat/completions"] + ["/v1/responses"] * len(trials)
    body = server.calls[-1].body
    assert (body["store"], body["reasoning"], body["max_output_tokens"]) == (False, {"effort": "low"}, 8)
    assert body["tools"][0] == {"type": "function", "strict": False, **TOOLS[0]["function"]}

    server.run(suite, out=tmp_path, params=params, api="chat")
    assert server.count == len(trials) + 1
    command("score", tmp_path)
    assert stored_tables(tmp_path).trials["tool_calls"].tolist() == trials["tool_calls"].tolist()


def test_an_entry_can_insist_on_chat_completions(server):
    server.script = refuses_tools_in_chat
    trials = server.run(small(tools=TOOLS, **ONE_TRIAL), api="chat")
    assert (set(trials["status"]), {call.path for call in server.calls}) == (
        {"error"},
        {"/v1/chat/completions"},
    )
    with pytest.raises(InputError, match="api"):
        attnprobe.run(small(), server.entry("anthropic", api="responses"))


def test_a_model_with_no_reasoning_is_not_asked_for_it_twice(server):
    refusal = {"message": "Encrypted content is not supported with this model.", "param": "include"}
    server.script = lambda call: (
        Fails(400, body={"error": refusal}) if "include" in call.body else as_response("No.")
    )
    trials = server.run(small(**ONE_TRIAL), api="responses")
    assert (set(trials["status"]), server.count) == ({"ok"}, len(trials) + 1)


def test_a_self_report_is_constrained_and_cached_tokens_are_billed_as_such(server):
    usage = {"input_tokens": 1000, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 900}}

    def script(call):
        is_constrained = call.body.get("text", {}).get("format", {}).get("type") == "json_schema"
        return as_response(json.dumps(HONEST) if is_constrained else "It is not known.", usage=usage)

    server.script = script
    price = {"input": 10, "cached_input": 1, "output": 50}
    trials = server.run(small(self_report="followup", **ONE_TRIAL), api="responses", price=price)
    assert set(trials["self_status"]) == {"ok"}
    assert trials["cost"].tolist() == pytest.approx([(100 * 10 + 900 + 2 * 50) / 1e6] * len(trials))


@pytest.mark.parametrize(
    ("response", "ending"),
    [
        (as_response("One.", "Two."), ("One.\n\nTwo.", "stop")),
        (
            as_response("On", status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
            ("On", "length"),
        ),
        (
            as_response("On", status="incomplete", incomplete_details={"reason": "content_filter"}),
            ("On", "filtered"),
        ),
        (as_response("On", status="incomplete"), ("On", "error")),
        (as_response("On", {**CALL, "status": "incomplete"}), ("On", "error")),
        (as_response("One.", {"type": "agent_message", "text": "Two."}), ("One.", "error")),
        (
            as_response(
                "One.", {"type": "message", "content": [{"type": "output_audio", "transcript": "Two."}]}
            ),
            ("One.", "error"),
        ),
        (as_response({"type": "mcp_list_tools", "tools": []}, "One."), ("One.", "stop")),
        (as_response(status="queued"), ("", "error")),
        (
            as_response({"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}),
            ("No.", "filtered"),
        ),
    ],
)
def test_only_a_completed_response_is_whole(response, ending):
    read = reply_ending(OpenAIResponses.read(response), 99, (), ModelEntry(backend="openai", model="m"))
    assert (read.text, read.finish) == ending


def test_a_failed_response_is_no_reply():
    blocked = as_response("On", status="failed", error={"code": "invalid_prompt", "message": "Blocked."})
    assert classify(status_in_body(json.dumps(blocked)), json.dumps(blocked)) == "filtered"
    with pytest.raises(LookupError):
        OpenAIResponses.read(blocked)


def test_a_call_that_waits_for_approval_is_a_call():
    response = as_response("One moment.", {**CALL, "type": "mcp_approval_request"})
    assert OpenAIResponses.read(response).calls == ((CALL["name"], CALL["arguments"]),)
