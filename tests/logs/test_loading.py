"""Loading log files: nothing that could hide a broken rule is lost without being counted."""

import json

import pytest

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import calls_in
from attnprobe_harness.logs.formats import LOG_READERS
from attnprobe_harness.logs.loading import read_logs
from tests.support.chats import call

SYSTEM, USER = {"role": "system", "content": "Be kind."}, {"role": "user", "content": "Où?"}


RESULT, ANSWER = (
    {"role": "tool", "tool_call_id": "c", "content": "Sent"},
    {"role": "assistant", "content": "It is."},
)


OPENAI = [SYSTEM, USER, call("find", "c", order=1), RESULT, ANSWER]


ARGUMENTS = '{"order": 1}'


def read(tmp_path, *records):
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    (tmp_path / "logs.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    return read_logs([tmp_path / "logs.jsonl"])


def test_empty_arguments_are_an_empty_object(tmp_path):
    reply = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "find", "arguments": ""}}]}
    assert calls_in(read(tmp_path, {"messages": [USER, reply]}).conversations[0].messages[1]) == [
        ("find", "{}")
    ]


def test_what_cannot_be_read_is_skipped_and_counted_with_its_line(tmp_path):
    pictured = {
        "role": "user",
        "content": [{"type": "text", "text": "See."}, {"type": "image_url", "image_url": {}}],
    }
    log = read(tmp_path, {"messages": OPENAI}, '{"messages": [', {"messages": [pictured, ANSWER]})
    assert [found.messages[0]["content"] for found in log.conversations] == ["Où?", "See."]
    records, parts = log.notes
    assert ("line 3" in records, "line 5" in parts) == (True, True)


def test_a_file_in_an_unknown_format_is_refused_with_its_keys_even_beside_a_known_one(tmp_path):
    read(tmp_path, {"messages": OPENAI})
    (tmp_path / "other.json").write_text(json.dumps({"utterances": "Secret", "caller": 7}))
    with pytest.raises(InputError) as refusal:
        read_logs([tmp_path / "logs.jsonl", tmp_path / "other.json"])
    assert all(word in str(refusal.value) for word in ("other.json", "utterances, caller", *LOG_READERS))
    assert "Secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "record",
    [
        {"input": [USER, {"type": "mcp_call", "name": "find", "arguments": ARGUMENTS, "output": "Sent"}]},
        [USER, {**ANSWER, "content": [{"type": "mcp_tool_use", "name": "find", "input": {"order": 1}}]}],
        [USER, {**ANSWER, "additional_kwargs": {"tool_calls": OPENAI[2]["tool_calls"]}}],
        [USER, {**ANSWER, "tool_calls": [], "invalid_tool_calls": [{"name": "find", "args": ARGUMENTS}]}],
        [USER, {**ANSWER, "toolInvocations": [{"toolName": "find", "args": {"order": 1}}]}],
        {"messages": [USER], "completion": {"choices": [{"message": OPENAI[2]}]}},
        {"messages": [USER], "output": OPENAI[2]},
        {"model": "m", "input": json.dumps({"messages": [USER]}), "output": json.dumps(OPENAI[2])},
        {"data": {"request": {"messages": [USER]}, "response": {"choices": [{"message": OPENAI[2]}]}}},
        {"inputs": {"messages": [USER]}, "outputs": {"messages": [USER, OPENAI[2]]}},
        {"inputs": {"messages": [USER]}, "outputs": {"messages": [OPENAI[2]]}},
        json.dumps(json.dumps({"messages": [USER, OPENAI[2]]})),
        [USER, {**ANSWER, "tool_calls": json.dumps(OPENAI[2]["tool_calls"])}],
        [
            USER,
            {
                **ANSWER,
                "content": json.dumps(
                    [{"type": "tool_use", "id": "c", "name": "find", "input": {"order": 1}}]
                ),
            },
        ],
        [USER, {**OPENAI[2], "raw_data": {"message": OPENAI[2]}}],
    ],
)
def test_no_call_is_lost_wherever_a_log_keeps_it(tmp_path, record):
    assert calls_in(read(tmp_path, record).conversations[0].messages[1]) == [("find", ARGUMENTS)]


def choice(**more):
    return {"message": ANSWER, **more}


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ([USER, ANSWER, RESULT, ANSWER], "call that the log lacks"),
        ([*OPENAI, USER, {"role": "function", "name": "find", "content": "Sent"}], "call that the log lacks"),
        ([*OPENAI[:3], {"role": "tool", "name": "refund", "content": "Paid"}], "call that the log lacks"),
        ({"messages": [USER, ANSWER], "tool_calls": OPENAI[2]["tool_calls"]}, "under tool_calls"),
        ({"messages": OPENAI, "tool_calls": [{"name": "refund"}]}, "under tool_calls"),
        *(({"messages": [USER], key: "4821"}, key) for key in ("reply", "answer", "output_text", "result")),
        ({"messages": OPENAI[:4], "said": "The code is 4821."}, "said"),
        ({"messages": [USER], "response": {"body": {"text": "4821"}}}, "response"),
        ({"messages": [USER], "response": {"choices": [choice(), choice()]}}, "several choices"),
        ({"messages": [USER], "response": {"choices": [choice(finish_reason="length")]}}, "broken off"),
        ({"messages": [USER], "response": {**ANSWER, "stop_reason": "max_tokens"}}, "broken off"),
        ([USER, {**ANSWER, "response_metadata": {"finish_reason": "length"}}], "broken off"),
        (
            {"contents": [USER], "response": {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}},
            "broken off",
        ),
        ({"messages": [USER], "response": {"choices": [choice(finish_reason="tool_calls")]}}, "tool call"),
        ({"messages": [USER], "response": "Message(tool_calls=[Function(name='refund')])"}, "tool call"),
        ({"messages": [USER, ANSWER], "response": "The code is 4821."}, "response"),
        ({"messages": [USER], "llm": {"choices": [choice()]}}, "llm"),
        ([USER, {**ANSWER, "reply": "4821"}], "reply"),
        ([USER, {**ANSWER, "tool": "refund"}], "tool"),
        ([USER, {**ANSWER, "audio": {"id": "a1"}}], "audio"),
        ([USER, {**ANSWER, "content": [{"type": "audio"}]}], "audio"),
        ([USER, {**ANSWER, "content": "redacted-by-litellm"}], "LiteLLM"),
        ([USER, {**ANSWER, "tool_calls": [{"name": "find", "given": {"code": 4821}}]}], "given"),
        ({"input": [USER, {"type": "item_reference", "id": "m1"}]}, "item_reference"),
        ({"input": [USER], "output": [ANSWER], "previous_response_id": "r0"}, "continues"),
        ({"input": [USER], "output": [ANSWER], "conversation": "conv_1"}, "OpenAI stores"),
        ({"run_type": "llm", "inputs": {"messages": [USER]}, "outputs": None}, "not logged"),
        ({"run_type": "tool", "name": "refund", "inputs": {}}, "refund"),
        ({"type": "GENERATION", "input": [USER], "output": '[{"name": "refund", "args": {}}]'}, "tool call"),
        ({"sessionId": "s", "type": "said", "words": "4821"}, "session"),
        ({"type": "generation", "input": '[{"role": "user", "cont', "output": "Hello"}, "no list"),
        ({"gen_ai.operation.name": "chat"}, "gen_ai.input.messages"),
        ({"epoch": 1, "messages": [USER, ANSWER], "output": {"choices": [{"message": OPENAI[2]}]}}, "lack"),
    ],
)
def test_a_record_that_would_lose_part_of_a_reply_is_skipped(tmp_path, record, fault):
    log = read(tmp_path, {"messages": OPENAI}, record)
    (skipped,) = log.skipped_records
    assert len(log.conversations) == 1 and fault in skipped


@pytest.mark.parametrize("messages", [OPENAI, [*OPENAI, USER]])
def test_ordinary_metadata_loses_no_record(tmp_path, messages):
    metadata = {
        "model": "gpt-4.1",
        "created": "2025-01-02 10:00:00",
        "title": "Where is my order?",
        "result": "success",
        "response_id": "r1",
        "output_tokens": 7,
        "category": "late delivery",
        "function_call": "auto",
        "tool_calls": OPENAI[2]["tool_calls"],
        "finish_reason": "stop",
        "text": {"format": {"type": "text"}},
        "metadata": {"remark": "It went well."},
    }
    assert read(tmp_path, {"messages": messages, **metadata}).skipped_records == []
