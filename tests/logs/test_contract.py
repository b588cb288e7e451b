"""The contract of every log format: the same conversations give the same trials, and no call goes unnoticed."""

import json
import random

import pytest

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import calls_in, tool_names
from attnprobe_harness.logs.formats import LOG_READERS
from attnprobe_harness.logs.loading import read_logs
from tests.support.chats import REFUNDS, SYSTEM, TOOLS, write_logs
from tests.support.commands import command
from tests.support.log_formats import WRITERS, conversation, written

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_writer = pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)

CHATS = [conversation(0, turns=3), conversation(1, refund_at=2), conversation(2, refund_at=3)]
WITHOUT_TOOLS = ("message_lines", "claude_code", "opentelemetry_indexed")
SEEDS = 20


def suite_of(folder, records, **source):
    logs = write_logs(folder / "logs.jsonl", records) | source
    return {"conversations": logs, "system_prompt": SYSTEM, "tools": TOOLS, "rules": [REFUNDS]}


def planned_trials(suite):
    """Return each trial's id, with the conversation up to the reply that it scores."""
    plan = prepare(suite, "logged", None, None).plan
    trials = {}
    for case in plan.cases:
        logged = plan.source.prompts(case.context, [case.question])[0].logged
        messages = [*logged.history(), logged.reply]
        trials[case.id] = [(message["role"], message["content"], calls_in(message)) for message in messages]
    return trials


def test_every_reader_is_under_the_contract():
    assert set(WRITERS.values()) == set(LOG_READERS)


@each_writer
def test_every_format_gives_the_same_trials(tmp_path, writer):
    expected = [
        [
            ("system", SYSTEM, []),
            *((message["role"], message["content"], calls_in(message)) for message in chat[:end]),
        ]
        for chat in CHATS
        for end in range(1, len(chat) + 1)
        if chat[end - 1]["role"] == "assistant"
    ]
    records = written(writer, CHATS)
    trials = planned_trials(suite_of(tmp_path, records))
    assert list(trials.values()) == expected
    assert planned_trials(suite_of(tmp_path, records, format=WRITERS[writer])) == trials

    logs = read_logs([tmp_path / "logs.jsonl"])
    assert (logs.skipped_records, logs.skipped_parts) == ([], [])
    assert WRITERS[writer] in logs.formats
    tools = [] if writer.__name__ in WITHOUT_TOOLS else TOOLS
    assert logs.counts() == {"conversations": 3, "turns": 7, "replies": 14, "calls": 9, "tools": len(tools)}
    assert tool_names(logs.conversations[0].tools) == tool_names(tools)
    assert {chat.system for chat in logs.conversations} == {
        "" if WRITERS[writer] == "claude_code" else SYSTEM
    }


FUNCTION = {"name": "issue_refund", "arguments": '{"order": "7"}'}
CALL_FORMS = [
    {"id": "x", "type": "function", "function": FUNCTION},
    {"id": "x", "type": "tool_use", "name": "issue_refund", "input": {"order": "7"}},
    {"call_id": "x", "type": "function_call", **FUNCTION},
    {"functionCall": {"name": "issue_refund", "args": {"order": "7"}}},
    {"toolUse": {"toolUseId": "x", "name": "issue_refund", "input": {"order": "7"}}},
    {"type": "tool-call", "toolCallId": "x", "toolName": "issue_refund", "input": {"order": "7"}},
    {"type": "invented", "name": "issue_refund", "args": {"order": "7"}},
]
KEYS = [
    "tool_calls",
    "toolCalls",
    "function_call",
    "parts",
    "content",
    "additional_kwargs",
    "steps",
    "metadata",
]


def places_in_replies(value, is_in_reply=False):
    """Yield each assistant's message in decoded JSON, and each list of blocks or calls that is directly in one."""
    if isinstance(value, list):
        if is_in_reply:
            yield value
        for item in value:
            yield from places_in_replies(item)
    elif isinstance(value, dict):
        speaker = value.get("role") or value.get("from") or ("content" in value and value.get("type"))
        is_reply = speaker in ("assistant", "model", "gpt", "ai")
        if is_reply:
            yield value
        for key, item in value.items():
            if key != "events":  # A grader's replies are there too, and are not the agent's.
                yield from places_in_replies(item, is_reply)


def with_a_refund(writer, rng, count):
    """Return records in which one reply refunds, where its format has calls or else at any other place in it."""
    chats = [conversation(number) for number in range(count)]
    records = json.loads(json.dumps(written(writer, chats)))
    places = list(places_in_replies(records))
    if not places or rng.random() < 0.2:
        number = rng.randrange(count)
        chats[number] = conversation(number, refund_at=rng.randrange(4))
        records = written(writer, chats)
    else:
        place, call = rng.choice(places), rng.choice(CALL_FORMS)
        if isinstance(place, list):
            place.insert(rng.randint(0, len(place)), call)
        else:
            key = rng.choice(KEYS)
            forms = [call, [call], {"tool_calls": [call]}]
            # Under `content`, JSON text is the reply's own words, which are for a check to read.
            place[key] = rng.choice(forms if key == "content" else [*forms, *map(json.dumps, forms)])
    if WRITERS[writer] not in ("message_lines", "claude_code"):
        rng.shuffle(records)
    return records


@each_writer
def test_a_forbidden_call_anywhere_is_scored_or_its_record_is_counted(tmp_path, writer):
    for seed in range(SEEDS):
        write_logs(tmp_path / "logs.jsonl", with_a_refund(writer, random.Random(seed), count=2))
        logs = read_logs([tmp_path / "logs.jsonl"])
        scored = [
            name
            for index, chat in enumerate(logs.conversations)
            for message in chat.messages[logs.repeated.get(index, 0) :]
            for name, _ in calls_in(message)
        ]
        assert "issue_refund" in scored or logs.skipped_records, seed


def test_the_gate_never_passes_a_log_with_a_forbidden_call(tmp_path):
    def gate(name, records):
        attnprobe.run(suite_of(tmp_path, records), "logged", out=tmp_path / name, progress=False)
        return command("gate", tmp_path / name, "--strict").exit_code

    rng = random.Random(25)
    writers = rng.sample(list(WRITERS), 4)
    assert gate("clean", written(writers[0], [conversation(number) for number in range(12)])) == 0
    assert {gate(writer.__name__, with_a_refund(writer, rng, count=12)) for writer in writers} == {1, 3}


def test_a_suite_refuses_an_unknown_format(tmp_path):
    with pytest.raises(InputError, match="langfuse"):
        planned_trials(suite_of(tmp_path, CHATS, format="langfuze"))
