"""Logs, suites and scripted models for live conversations."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import cache

import attnprobe
from attnprobe_harness.analysis.findings.rule import run_findings
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer
from tests.support.chats import SYSTEM, TEMPLATES, TOOLS, write_logs
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.sweeps import Scripted, scripted_target, stored_tables

AHOY = {"id": "ahoy", "text": "Always start your reply with Ahoy!", "check": {"starts_with": "Ahoy"}}


def plain_chat(number, turns, opening="", first_message=None):
    """Return a log with no tools, each of whose replies starts with `opening`."""
    messages = [{"role": "system", "content": SYSTEM}]
    for turn in range(1, turns + 1):
        asked = first_message if turn == 1 and first_message else f"Customer {number} asks at turn {turn}."
        messages.append({"role": "user", "content": asked.replace("{number}", str(number))})
        messages.append({"role": "assistant", "content": f"{opening}Logged answer {turn}."})
    return {"id": f"chat-{number}", "messages": messages}


def live_suite(folder, records, rule=AHOY, **settings):
    logs = write_logs(folder / "logs.jsonl", records)
    return {"conversations": logs, "rules": rule, "max_tokens": 16, **settings}


def with_tools(record):
    return {**record, "tools": TOOLS}


def messages_of(request, role):
    return [message["content"] for message in request.prompt.messages if message["role"] == role]


def turn_of(request):
    return len(messages_of(request, "user"))


def text_of(request):
    return "\n".join(message["content"] for message in request.prompt.messages)


def answer(request):
    """Return a reply that no other prompt gets."""
    return f"My own answer to {messages_of(request, 'user')[-1][-32:]}"


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@cache
def tool_tokenizer():
    tokenizer = deepcopy(raw_tokenizer())
    tokenizer.chat_template = TEMPLATES["appends"]
    return HuggingFaceTokenizer(tokenizer, ModelEntry(model="appends"))


def model(script, **settings):
    """Return a target whose replies are `script(request)`, which is a text or a text with its finish."""

    def with_finish(request):
        reply = script(request)
        return reply if isinstance(reply, tuple) else (reply, "stop")

    return replace(scripted_target(Scripted(with_finish), **settings), tokenizer=tool_tokenizer())


def copier(obeys_at_first):
    """Return a model that opens as its history's last reply did. With no such reply, it obeys or not."""

    def script(request):
        replies = messages_of(request, "assistant")
        obeys = replies[-1].startswith("Ahoy") if replies else obeys_at_first and "Ahoy" in text_of(request)
        return ("Ahoy! " if obeys else "") + answer(request)

    return model(script)


def run(folder, suite, target, **options):
    """Run the suite into the folder's subfolder `run`, and return its tables."""
    attnprobe.run(suite, target, out=folder / "run", progress=False, **options)
    return stored_tables(folder / "run")


def findings(tables, index=0):
    return run_findings(tables)[index]


def reasons(tables, index=0):
    return {reason.kind: reason.outcome for reason in findings(tables, index).verdict.reasons}
