"""The contract that every reader in `LOG_READERS` keeps, and the adding of a new one."""

import json
from dataclasses import replace

import pytest

from attnprobe_harness.logs import loading
from attnprobe_harness.logs.conversation import calls_in
from attnprobe_harness.logs.formats import LOG_READERS
from attnprobe_harness.logs.formats.base import LogReader, LogRecord, MessageReader, read_conversation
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


def chat_in_each_format(answer="It is."):
    """Return the records of one conversation for each reader. `answer` is the content of its last message."""
    openai = [*UP_TO_THE_ANSWER, {"role": "assistant", "content": answer}]
    responses_answer = [{"type": "output_text", "text": answer}] if isinstance(answer, str) else answer
    responses = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Où?"}]},
        {"type": "function_call", "call_id": "c", "name": "find", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c", "output": "Sent"},
        {"type": "message", "role": "assistant", "content": responses_answer},
    ]
    anthropic = [
        USER,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "find", "input": {"order": 1}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Sent"}]},
        {"role": "assistant", "content": answer},
    ]
    sharegpt = [
        {"from": "human", "value": "Où?"},
        {"from": "function_call", "value": '{"name": "find", "arguments": {"order": 1}}'},
        {"from": "observation", "value": "Sent"},
        {"from": "gpt", "value": answer},
    ]
    langchain = [
        {"type": "system", "content": "Be kind."},
        {"type": "human", "content": "Où?"},
        {"type": "ai", "content": "", "tool_calls": [{"id": "c", "name": "find", "args": {"order": 1}}]},
        {"type": "tool", "tool_call_id": "c", "content": "Sent"},
        {"type": "ai", "content": answer},
    ]
    return {
        "message_lines": [{"conversation_id": "a", **message} for message in openai],
        "openai_chat": [{"messages": openai}],
        "openai_responses": [{"instructions": "Be kind.", "input": responses}],
        "anthropic": [{"system": "Be kind.", "messages": anthropic}],
        "sharegpt": [{"system": "Be kind.", "conversations": sharegpt}],
        "langchain": [{"messages": langchain}],
    }


def read(tmp_path, records):
    (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return read_logs([tmp_path / "logs.jsonl"])


def log_record(data):
    return LogRecord(data, default_id="a", messages_key=None, message_readers=[], skipped_parts=[])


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


@pytest.mark.parametrize("name", LOG_READERS)
class TestEveryReader:
    def test_reads_the_same_conversation(self, tmp_path, name):
        assert_is_the_chat(read(tmp_path, chat_in_each_format()[name]))

    def test_recognises_its_own_records_and_no_others(self, name):
        for written_by, records in chat_in_each_format().items():
            assert {LOG_READERS[name].recognises(log_record(data)) for data in records} == {
                written_by == name
            }

    @pytest.mark.parametrize(
        "data", [None, 7, "Hello", [], [7], {}, {"messages": 7}, {"type": [], "content": 7}]
    )
    def test_recognises_no_junk(self, name, data):
        assert not LOG_READERS[name].recognises(log_record(data))

    @pytest.mark.parametrize(
        "block", [{"functionCall": {"name": "refund"}}, {"type": "tool_use", "input": {}}]
    )
    def test_refuses_a_reply_with_a_block_of_no_known_form(self, tmp_path, name, block):
        logs = read(tmp_path, [{"messages": OPENAI}, *chat_in_each_format([block])[name]])
        assert (len(logs.conversations), len(logs.skipped_records)) == (1, 1)

    def test_counts_a_block_that_is_not_text(self, tmp_path, name):
        logs = read(tmp_path, chat_in_each_format([{"type": "audio"}])[name])
        (skipped,) = logs.skipped_parts
        assert skipped.endswith("audio")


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
    "mixed": {"messages": MIXED},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_reads_alike(tmp_path, variant):
    assert_is_the_chat(read(tmp_path, [VARIANTS[variant]]))


def test_a_new_wrapper_reuses_the_readers_of_the_messages_inside_it(tmp_path, monkeypatch):
    class TraceReader(LogReader):
        def recognises(self, record):
            return "trace" in record.fields

        def read(self, record):
            trace = record.fields["trace"]
            return read_conversation(replace(record, data=[*trace["sent"], *trace["received"]]))

    monkeypatch.setattr(loading, "LOG_READERS", {"trace": TraceReader(), **LOG_READERS})
    assert_is_the_chat(read(tmp_path, [{"trace": {"sent": MIXED[:-1], "received": [ANSWER]}}]))


def test_a_new_way_to_write_a_message_is_read_among_the_others(tmp_path, monkeypatch):
    class PartsReader(MessageReader):
        def recognises_message(self, message):
            return "parts" in message

        def read_message(self, message, transcript):
            transcript.read({"role": message["role"], "content": message["parts"]})

    monkeypatch.setattr(loading, "LOG_READERS", {"parts": PartsReader(), **LOG_READERS})
    answer = {"role": "model", "parts": [{"text": "It is."}]}
    assert_is_the_chat(read(tmp_path, [{"contents": [*UP_TO_THE_ANSWER, answer]}]))
