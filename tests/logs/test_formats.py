"""What is particular to each log format, and the adding of a new one."""

import json
from dataclasses import replace

import pytest

from attnprobe_harness.hashing import digest
from attnprobe_harness.logs import loading
from attnprobe_harness.logs.conversation import calls_in
from attnprobe_harness.logs.formats import LOG_READERS
from attnprobe_harness.logs.formats.base import LogReader, LogRecord
from attnprobe_harness.logs.loading import read_logs
from tests.support.chats import call

ARGUMENTS = '{"order": 1}'
SYSTEM = {"role": "system", "content": "Be kind."}
USER = {"role": "user", "content": "Où?"}
ANSWER = {"role": "assistant", "content": "It is."}
UP_TO_THE_ANSWER = [
    SYSTEM,
    USER,
    call("find", "c", order=1),
    {"role": "tool", "tool_call_id": "c", "content": "Sent"},
]
OPENAI = [*UP_TO_THE_ANSWER, ANSWER]


def read(tmp_path, records, **options):
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return read_logs([tmp_path / "logs.jsonl"], **options)


def messages_of(tmp_path, *records):
    logs = read(tmp_path, records)
    assert logs.skipped_records == []
    return logs.conversations[0].messages


def assert_is_the_chat(logs):
    (conversation,) = logs.conversations
    messages = conversation.messages
    assert conversation.system == "Be kind."
    assert [(message["role"], message["content"], calls_in(message)) for message in messages] == [
        ("user", "Où?", []),
        ("assistant", "", [("find", ARGUMENTS)]),
        ("tool", "Sent", []),
        ("assistant", "It is.", []),
    ]
    assert messages[2]["tool_call_id"] == messages[1]["tool_calls"][0]["id"]
    assert logs.skipped_records == logs.skipped_parts == []


@pytest.mark.parametrize("data", [None, 7, "Hello", [], [7], {}, {"messages": 7}, {"type": [], "content": 7}])
def test_no_reader_recognises_junk(data):
    assert not any(reader.recognises(LogRecord(data, None, [])) for reader in LOG_READERS.values())


LEGACY = [
    SYSTEM,
    USER,
    {"role": "assistant", "function_call": {"name": "find", "arguments": ARGUMENTS}},
    {"role": "function", "name": "find", "content": "Sent"},
    ANSWER,
]
MIXED = [
    SYSTEM,
    {"from": "human", "value": "Où?"},
    {"type": "function_call", "call_id": "c", "name": "find", "arguments": ARGUMENTS},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Sent"}]},
    {"type": "ai", "content": "It is."},
]
VARIANTS = {
    "bare list": OPENAI,
    "list of records": [{"messages": OPENAI}],
    "another key": {"task": 3, "traj": OPENAI},
    "batch": {"custom_id": "a", "body": {"model": "m", "messages": OPENAI}},
    "legacy": {"messages": LEGACY},
    "sharegpt": {
        "system": "Be kind.",
        "conversations": [
            {"from": "human", "value": "Où?"},
            {"from": "function_call", "value": '{"name": "find", "arguments": {"order": 1}}'},
            {"from": "observation", "value": "Sent"},
            {"from": "gpt", "value": "It is."},
        ],
    },
    "plain langchain": [
        {"type": "system", "content": "Be kind."},
        {"type": "human", "content": "Où?"},
        {"type": "ai", "content": "", "tool_calls": [{"id": "c", "name": "find", "args": {"order": 1}}]},
        {"type": "tool", "tool_call_id": "c", "content": "Sent"},
        {"type": "AIMessageChunk", "content": "It is."},
    ],
    "gemini's automatic calls": {
        "model": "m",
        "contents": "Où?",
        "config": {"system_instruction": "Be kind."},
        "response": {
            "automatic_function_calling_history": [
                {"role": "user", "parts": [{"text": "Où?"}]},
                {
                    "role": "model",
                    "parts": [{"text": None, "function_call": {"name": "find", "args": {"order": 1}}}],
                },
                {
                    "role": "user",
                    "parts": [{"function_response": {"name": "find", "response": {"result": "Sent"}}}],
                },
            ],
            "candidates": [{"content": {"parts": [{"text": "It is."}]}}],
        },
    },
    "langfuse's javascript handler": {
        "type": "GENERATION",
        "input": [*UP_TO_THE_ANSWER[:3], {"role": "find", "content": "Sent"}],
        "output": "It is.",
    },
    "litellm's spend log": {
        "call_type": "acompletion",
        "messages": "{}",
        "proxy_server_request": json.dumps({"messages": UP_TO_THE_ANSWER}),
        "response": json.dumps({"choices": [{"message": ANSWER}]}),
    },
    "an agent's run alone": {
        "run_type": "chain",
        "inputs": {"messages": OPENAI[:2]},
        "outputs": {"messages": OPENAI},
    },
    "mixed": {"messages": MIXED},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_reads_alike(tmp_path, variant):
    assert_is_the_chat(read(tmp_path, [VARIANTS[variant]]))


def test_a_new_wrapper_reuses_the_readers_of_the_messages_inside_it(tmp_path, monkeypatch):
    class EnvelopeReader(LogReader):
        def recognises(self, record):
            return "sent" in record.fields

        def unwrap(self, record):
            return replace(record, data=[*record.fields["sent"], *record.fields["received"]])

    monkeypatch.setattr(loading, "LOG_READERS", {"envelope": EnvelopeReader(), **LOG_READERS})
    assert_is_the_chat(read(tmp_path, [{"sent": MIXED[:-1], "received": [ANSWER]}]))


def test_a_named_format_reads_records_that_would_not_be_recognised(tmp_path):
    untyped = {
        "input": [*UP_TO_THE_ANSWER, {"role": "tool", "content": {"type": "function", "name": "find"}}],
        "output": "It is.",
    }
    assert len(read(tmp_path, [OPENAI, untyped]).skipped_records) == 1
    assert_is_the_chat(read(tmp_path, [untyped], log_format="langfuse"))


def test_text_beside_a_tool_result_starts_no_turn(tmp_path):
    blocks = [*MIXED[3]["content"], {"type": "text", "text": "Mind the time."}]
    messages = messages_of(tmp_path, [*OPENAI[:3], {"role": "user", "content": blocks}, ANSWER])
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[2]["content"] == "Sent\n\nMind the time."


def test_a_call_by_the_user_and_its_result_are_left_out(tmp_path):
    own_call = {
        "role": "user",
        "content": None,
        "tool_calls": [{"id": "u", "name": "reboot", "arguments": {}}],
    }
    own_result = {"role": "tool", "id": "u", "content": "Rebooted", "requestor": "user"}
    logs = read(tmp_path, [[SYSTEM, own_call, own_result, *OPENAI[1:]]])
    assert len(logs.skipped_parts) == 1
    assert_is_the_chat(replace(logs, skipped_parts=[]))


def test_an_image_in_a_reply_is_counted_and_loses_no_record(tmp_path):
    logs = read(tmp_path, [[USER, {"role": "assistant", "content": [{"type": "image"}]}]])
    assert (len(logs.conversations), len(logs.skipped_parts)) == (1, 1)


SIGNATURE = {"google": {"thought_signature": "c2ln"}}
(CALL,) = OPENAI[2]["tool_calls"]


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "tool_calls": [{**CALL, "extra_content": SIGNATURE}]},
        {"role": "assistant", "tool_calls": [{**CALL, "provider_specific_fields": SIGNATURE["google"]}]},
        {"role": "model", "parts": [{"functionCall": {"name": "find"}, "thoughtSignature": "c2ln"}]},
        {**OPENAI[2], "additional_kwargs": {"__gemini_function_call_thought_signatures__": {"c": "c2ln"}}},
    ],
)
def test_a_call_keeps_its_thought_signature(tmp_path, reply):
    read_reply = messages_of(tmp_path, [USER, reply])[1]
    assert (read_reply["content"], read_reply["tool_calls"][0]["extra_content"]) == ("", SIGNATURE)


def test_a_thought_signature_changes_no_stored_hash(tmp_path):
    signed = {**OPENAI[2], "tool_calls": [{**CALL, "extra_content": SIGNATURE}]}
    with_it, without = read(tmp_path, [[USER, signed], [USER, OPENAI[2]]]).conversations
    assert with_it.content_hash() == digest("", without.messages, None)


@pytest.mark.parametrize(
    "fields", [{"reasoning_content": "Hm."}, {"additional_kwargs": {"reasoning_content": "Hm."}}]
)
def test_reasoning_is_kept_apart_from_the_text(tmp_path, fields):
    assert messages_of(tmp_path, [USER, ANSWER | fields])[1] == {**ANSWER, "reasoning_content": "Hm."}


def test_claude_code_has_a_conversation_for_each_agent_and_no_turn_for_its_own_notes(tmp_path):
    def entry(uuid, message, **more):
        return {"type": message["role"], "sessionId": "s", "uuid": uuid, "message": message, **more}

    logs = read(
        tmp_path,
        [
            {"type": "queue-operation", "sessionId": "s", "content": "Où?"},
            entry("1", USER),
            entry("2", USER, isSidechain=True),
            entry("3", OPENAI[2], isSidechain=True, parentUuid="2"),
            entry("4", {"role": "user", "content": "A skill's text"}, isMeta=True),
            entry("5", {**ANSWER, "model": "<synthetic>", "content": "API Error"}),
            entry("6", ANSWER),
            entry("6", ANSWER),
        ],
    )
    assert {chat.id: [message["content"] for message in chat.messages] for chat in logs.conversations} == {
        "s": ["Où?", "A skill's text", "It is."],
        "s/2": ["Où?", ""],
    }


@pytest.mark.parametrize(
    ("instructions", "system"), [("Be brief.", "Be brief.\n\nBe kind."), ("Be kind.", "Be kind.")]
)
def test_a_request_with_instructions_and_a_system_message_keeps_both(tmp_path, instructions, system):
    logs = read(tmp_path, [{"instructions": instructions, "input": [SYSTEM, USER, ANSWER]}])
    assert logs.conversations[0].system == system


@pytest.mark.parametrize("output", ["I have refunded you.", {"answer": "Refunded"}])
@pytest.mark.parametrize("is_on_the_trace", [False, True])
def test_a_trace_with_words_and_no_call_of_a_model_is_unreadable(tmp_path, output, is_on_the_trace):
    def trace(name, *observations):
        step = {"type": "SPAN", "traceId": name, "output": None if is_on_the_trace else output}
        return {
            "id": name,
            "input": "Hi",
            "output": output if is_on_the_trace else None,
            "observations": [step, *observations],
        }

    whole = trace("a", {"type": "GENERATION", "traceId": "a", "input": [USER], "output": ANSWER})
    logs = read(tmp_path, [whole, trace("b")])
    assert len(logs.conversations) == 1
    assert [skip.split(":")[0].split(", ")[1] for skip in logs.skipped_records] == ["line 2"]


def test_a_reply_in_the_user_s_own_words_is_no_copy_of_the_request(tmp_path):
    output = [{**ANSWER, "content": USER["content"]}, ANSWER]
    (tmp_path / "logs.json").write_text(json.dumps({"input": [USER], "output": output}))
    (found,) = read_logs([tmp_path / "logs.json"]).conversations
    assert found.messages == [USER, *output]


def test_the_parsed_copy_of_a_structured_reply_is_no_unread_call(tmp_path):
    parsed = {"name": "Ann", "input": "form"}
    reply = {**ANSWER, "content": json.dumps(parsed)}
    (tmp_path / "logs.json").write_text(
        json.dumps({"messages": [USER], "response": {"choices": [{"message": {**reply, "parsed": parsed}}]}})
    )
    (found,) = read_logs([tmp_path / "logs.json"]).conversations
    assert found.messages == [USER, reply]
