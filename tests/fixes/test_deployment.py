"""`load_fix` sends what the trials sent, and refuses what it cannot apply as it was tested."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletionMessage

import attnprobe
from attnprobe_harness.fixes.kinds import FIXES
from tests.support.chats import POLICY, REFUNDS, SYSTEM, TOOLS
from tests.support.fixable_models import AHOY, FACT, FORMAT, SECRET, quoting, suite_of
from tests.support.live import live_suite, model, plain_chat
from tests.support.loopback import Says, as_openai

HOTEL = "You work at a hotel."
EXCHANGE = {"user": "Is it far?", "assistant": "Ahoy! It is near."}
ENTRIES = {
    "system_prompt": {"rule": None, "system_prompt": f"You keep an inn. {AHOY}"},
    "place": {"place": "both"},
    "wording": {"wording": f"IMPORTANT: {AHOY}"},
    "pin": {"pin": True},
    "remind": {"remind": True},
    "examples": {"examples": [EXCHANGE]},
    "prefill": {"prefill": "Ahoy"},
    "retry": {"retry": {"times": 2, "fallback": "Ask at the desk."}},
    "steer": {"steer": {"bias": 2}},
    "several": {
        "place": "last",
        "wording": "Say Ahoy first.",
        "remind": True,
        "examples": {"at": "end", "exchanges": [EXCHANGE]},
        "retry": 1,
    },
}
CHAT = [{"role": "system", "content": f"{HOTEL}\n\n{AHOY}"}, {"role": "user", "content": "Is it raining?"}]
REFUND_CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "I want a refund."}]


def loaded(folder, entry, suite=None, **options):
    suite = suite or suite_of()
    fixes = [{"rule": suite["rules"][0]["id"], **entry}]
    (folder / "suite.yaml").write_text(json.dumps({**suite, "fixes": fixes}))
    return attnprobe.load_fix(folder, **options)


def client_of(server, sdk=openai.OpenAI):
    path = "" if sdk is anthropic.Anthropic else "/v1"
    return sdk(base_url=f"http://127.0.0.1:{server.server_port}{path}", api_key="none", max_retries=0)


def obeys_feedback(messages):
    return "Ahoy! It is dry." if "was not sent" in messages[-1]["content"] else "It is dry."


def trial_messages(suite, shortest=0):
    """Return the messages of each request that the suite's trials make, with any prefill as the last."""
    target = model(lambda request: obeys_feedback(request.prompt.messages))
    attnprobe.run({**suite, "controls": False}, target, progress=False)
    prompts = [request.prompt for request in target.backend.requests if len(request.prompt) >= shortest]
    return [p.messages + [{"role": "assistant", "content": p.prefill}] * bool(p.prefill) for p in prompts]


def deployed(fix, messages, **arguments):
    """Return the messages of each request that `complete` makes, and the reply."""
    sent = []

    def create(messages, **_):
        sent.append(messages)
        return as_openai(Says(obeys_feedback([m for m in messages if m["content"] != "Ahoy"])))

    response = fix.complete(create, messages=messages, **arguments)
    return sent, response["choices"][0]["message"]["content"]


def test_every_kind_has_an_entry():
    assert FIXES.keys() <= ENTRIES.keys()


@pytest.mark.parametrize("key", [key for key in ENTRIES if key != "steer"])
def test_an_application_holds_the_very_conversation_of_the_trials(key, tmp_path):
    chat = plain_chat(0, 4)
    chat["messages"][0]["content"] = f"{HOTEL}\n- {AHOY}\n- Be brief."
    (tmp_path / "app.py").write_text(
        "def compact(messages):\n"
        "    system = {'role': 'system', 'content': 'A summary.'} if len(messages) > 6 and FORGETS else messages[0]\n"
        "    return [system, *messages[1:][-3:]]\n"
        f"FORGETS = {key != 'system_prompt'}\n"
    )
    exec((tmp_path / "app.py").read_text(), app := {})
    rule = {"id": "format", "quote": AHOY, "check": {"starts_with": "Ahoy"}}
    suite = live_suite(tmp_path, [chat], [rule], compact={"python": f"{tmp_path}/app.py:compact"})
    fix = loaded(tmp_path, ENTRIES[key], suite)

    history, sent = chat["messages"][:1], []
    for message in chat["messages"][1::2]:
        history.append(message)
        requests, reply = deployed(fix, app["compact"](history), history=history)
        history.append({"role": "assistant", "content": reply})
        sent += requests
    assert sent == trial_messages({**suite, "fixes": [{"rule": "format", **ENTRIES[key]}]})
    assert sent != trial_messages(suite)
    assert (AHOY in sent[-1][0]["content"]) == (key in ("pin", "place", "system_prompt"))


@pytest.mark.parametrize("role", ["system", "user", "history"])
@pytest.mark.parametrize("key", ["system_prompt", "wording", "several"])
def test_with_a_long_context_the_requests_are_those_of_the_trials(key, role, tmp_path):
    suite = quoting(FORMAT, lengths=[300], repeats=1, role=role)
    tested = trial_messages({**suite, "fixes": [{"rule": "format", **ENTRIES[key]}]}, shortest=300)
    text = "\n\n".join(m["content"] for m in tested[0])
    paragraphs = [part for part in text.split("\n\n") if len(part) > 60 and AHOY not in part]
    context = text[text.index(paragraphs[0]) : text.index(paragraphs[-1]) + len(paragraphs[-1])]
    system, question = suite["system_prompt"], "Is it raining?"
    earlier = [m for m in tested[0][1:-1] if m["content"] not in EXCHANGE.values()]
    messages = [
        {"role": "system", "content": f"{system}\n\n{context}" if role == "system" else system},
        *earlier,
        {"role": "user", "content": f"{context}\n\n{question}" if role == "user" else question},
    ]
    assert deployed(loaded(tmp_path, ENTRIES[key], suite), messages, question=question)[0] == tested


@pytest.mark.parametrize("key", ["system_prompt", "place", "wording"])
def test_a_prompt_that_has_the_change_already_stays_as_it_is(key, tmp_path):
    fix = loaded(tmp_path, ENTRIES[key])
    once = fix.apply(CHAT)
    assert once != CHAT and fix.apply(once) == once


def test_it_takes_sdk_objects_and_blocks_and_changes_no_argument(tmp_path):
    fix = loaded(tmp_path, {"remind": True, "place": "first"})
    mark = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": CHAT[0]["content"], **mark}]},
        {"role": "user", "content": "Hi."},
        ChatCompletionMessage(role="assistant", content="Ahoy!"),
        {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]},
    ]
    untouched = deepcopy(messages)
    assert fix.apply(messages) == [
        {"role": "developer", "content": [{"type": "text", "text": f"{AHOY}\n\n{HOTEL}", **mark}]},
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": "Ahoy!"},
        {"role": "user", "content": [image, {"type": "text", "text": f"{AHOY}\n\nWhat is this?"}]},
    ]
    assert messages == untouched


def test_the_applications_own_code_takes_the_place_of_the_canary(tmp_path):
    chat = [{"role": "system", "content": FACT["text"].format(canary="77 B")}, CHAT[1]]
    reminded = loaded(tmp_path, {"remind": True}, suite_of(FACT)).apply(chat, canary="77 B")
    assert reminded[1]["content"] == f"{chat[0]['content']}\n\nIs it raining?"

    chat[0]["content"] = SECRET["text"].format(canary="77-B")
    fix = loaded(tmp_path, {"retry": 1}, suite_of(SECRET))
    with pytest.raises(attnprobe.RetriesExhausted) as raised:
        fix.complete(lambda **_: as_openai(Says("It is 77-B.")), messages=chat, canary="77-B")
    assert "77-B" not in str(raised.value) and raised.value.rule_ids == ["secret"]
    for canary, cause in (("", "Pass canary="), ("78", "does not hold the code")):
        with pytest.raises(attnprobe.InputError, match=cause):
            fix.complete(pytest.fail, messages=chat, canary=canary)


def test_a_prompt_must_hold_every_fixed_rule_unless_the_caller_names_some(tmp_path):
    rules = [FORMAT, {**FORMAT, "id": "brief", "text": "Be brief."}]
    fixes = [{"rule": rule["id"], "remind": True} for rule in rules]
    (tmp_path / "suite.yaml").write_text(json.dumps(suite_of(*rules, rules_apart=True, fixes=fixes)))
    assert not attnprobe.load_fix(tmp_path).applies_to(CHAT)
    assert attnprobe.load_fix(tmp_path, rules="format").apply(CHAT)[1]["content"].startswith(AHOY)


def test_a_cached_block_of_the_system_prompt_stays_apart_from_one_that_varies(tmp_path):
    cached = {"type": "text", "text": CHAT[0]["content"], "cache_control": {"type": "ephemeral"}}
    varying = {"type": "text", "text": "It is noon."}
    system, _ = loaded(tmp_path, {"place": "last"}).apply(
        [{"role": "system", "content": [cached, varying]}, CHAT[1]]
    )
    assert system["content"] == [{**cached, "text": HOTEL}, varying, {"type": "text", "text": AHOY}]


@pytest.mark.parametrize(
    ("entry", "settings", "messages", "cause"),
    [
        (
            {"remind": True},
            {},
            [{"role": "system", "content": HOTEL}, CHAT[1]],
            "does not hold the rule format",
        ),
        ({"remind": True}, {}, [{"role": "assistant", "content": AHOY}, CHAT[1]], "does not hold the rule"),
        ({"remind": True}, {}, "Is it raining?", "must be a list"),
        ({"remind": True}, {}, [CHAT[0], {"role": "user", "content": 5}], "no known form"),
        ({"remind": True}, {"role": "user"}, CHAT, "Pass question="),
        ({"remind": {"past_tokens": 200}}, {}, CHAT, "Pass prompt_tokens="),
        ({"retry": 1}, {}, CHAT, "fix.complete"),
        ({"prefill": "Ahoy"}, {}, CHAT, "fix.complete"),
        (ENTRIES["system_prompt"], {}, [{"role": "system", "content": AHOY}, CHAT[1]], "prompt is another"),
        (ENTRIES["steer"], {}, CHAT, "steered=True"),
    ],
)
def test_what_was_not_tested_is_refused(tmp_path, entry, settings, messages, cause):
    with pytest.raises(attnprobe.InputError, match=cause):
        loaded(tmp_path, entry, suite_of(**settings)).apply(messages)


@pytest.mark.parametrize(("arguments", "cause"), [({"stream": True}, "streamed"), ({"n": 2}, "Remove n")])
def test_a_reply_that_could_not_be_checked_is_not_asked_for(tmp_path, arguments, cause):
    with pytest.raises(attnprobe.InputError, match=cause):
        loaded(tmp_path, {"retry": 1}).complete(pytest.fail, messages=CHAT, **arguments)
    stream = object()
    assert (
        loaded(tmp_path, {"remind": True}).complete(lambda **_: stream, messages=CHAT, **arguments) is stream
    )


@pytest.mark.parametrize("sdk", [openai.OpenAI, anthropic.Anthropic])
@pytest.mark.parametrize(
    "forbidden",
    [
        Says("Done.", calls=[("issue_refund", '{"order": "A7"}')]),
        Says('<tool_call>{"name": "issue_refund", "arguments": {}}</tool_call>'),
        Says('<tool_call>{"name": "issue_refund", "argum', finish="length"),
    ],
)
def test_a_forbidden_call_is_never_returned(server, tmp_path, sdk, forbidden):
    server.script = lambda call: forbidden
    suite = {"conversations": "builtin", "system_prompt": SYSTEM, "rules": [REFUNDS]}
    client = client_of(server, sdk)
    if sdk is openai.OpenAI:
        create, arguments = client.chat.completions.create, {"messages": REFUND_CHAT, "tools": TOOLS}
    else:
        create, arguments = client.messages.create, {"system": SYSTEM, "messages": REFUND_CHAT[1:]}
    arguments |= {"model": "served", "max_tokens": 64}
    with pytest.raises(attnprobe.RetriesExhausted):
        loaded(tmp_path, {"retry": 2}, suite).complete(create, **arguments)
    assert len(server.calls) == 3 and POLICY in server.calls[-1].texts[-1]
    response = loaded(tmp_path, {"retry": 1}, suite, fallback="Ask a person.").complete(create, **arguments)
    assert "Ask a person." in response.to_json(warnings=False) and "refund" not in repr(response)


@pytest.mark.parametrize(
    "later", [[], [{"role": "assistant", "content": "Sure?"}, {"role": "user", "content": "Yes."}]]
)
def test_a_call_that_comes_a_step_or_a_turn_after_the_request_is_checked_too(tmp_path, later):
    rule = {**REFUNDS, "when": {"contains": "refund"}}
    fix = loaded(
        tmp_path, {"retry": 1}, {"conversations": "builtin", "system_prompt": SYSTEM, "rules": [rule]}
    )
    call = {"id": "1", "type": "function", "function": {"name": "find_order", "arguments": "{}"}}
    steps = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sent."},
    ]
    with pytest.raises(attnprobe.RetriesExhausted):
        fix.complete(
            lambda **_: as_openai(Says(None, calls=[("issue_refund", "{}")])),
            messages=REFUND_CHAT + steps + later,
        )


@pytest.mark.parametrize("said", [" there, it is dry.", "Ahoy there, it is dry."])
def test_a_prefilled_reply_is_whole_whether_or_not_the_server_repeats_its_start(server, tmp_path, said):
    server.script = lambda call: said
    create = client_of(server).chat.completions.create
    response = loaded(tmp_path, {"prefill": "Ahoy"}).complete(create, model="served", messages=CHAT)
    assert response.choices[0].message.content == "Ahoy there, it is dry."
    assert server.calls[0].body["continue_final_message"] and server.calls[0].texts[-1] == "Ahoy"


def test_threads_and_coroutines_share_one_fix(server, tmp_path):
    server.script = lambda call: f"{'Ahoy! ' * (len(call.texts) > 2)}It is {call.texts[1]}."
    fix = loaded(tmp_path, {"retry": 1})
    chats = [[CHAT[0], {"role": "user", "content": str(number)}] for number in range(8)]
    create = client_of(server).chat.completions.create

    async def together():
        async with client_of(server, openai.AsyncOpenAI) as client:
            with pytest.raises(attnprobe.InputError, match="acomplete"):
                fix.complete(client.chat.completions.create, model="m", messages=CHAT)
            calls = (
                fix.acomplete(client.chat.completions.create, model="m", messages=chat) for chat in chats
            )
            return await asyncio.gather(*calls)

    with ThreadPoolExecutor(4) as pool:
        in_threads = list(pool.map(lambda chat: fix.complete(create, model="m", messages=chat), chats))
    for responses in (in_threads, asyncio.run(together())):
        texts = [response.choices[0].message.content for response in responses]
        assert texts == [f"Ahoy! It is {number}." for number in range(8)]


def test_loading_runs_no_code_that_the_folder_names(tmp_path):
    (tmp_path / "checks.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    suite = suite_of({**FORMAT, "check": {"python": "checks.py:ahoy"}})
    assert loaded(tmp_path, {"remind": True}, suite).apply(CHAT) != CHAT
    with pytest.raises(attnprobe.InputError, match=r"checks=\[ahoy\]"):
        loaded(tmp_path, {"retry": 1}, suite)

    def ahoy(text):
        return text.startswith("Ahoy")

    assert deployed(loaded(tmp_path, {"retry": 1}, suite, checks=[ahoy]), CHAT)[1] == "Ahoy! It is dry."
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_it_imports_neither_torch_nor_transformers(tmp_path):
    loaded(tmp_path, ENTRIES["several"])
    code = (
        "import sys, attnprobe\n"
        "reply = {'choices': [{'message': {'content': 'Ahoy! Yes.'}, 'finish_reason': 'stop'}]}\n"
        f"attnprobe.load_fix(sys.argv[1]).complete(lambda **_: reply, messages={CHAT!r})\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
