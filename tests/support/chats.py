"""Conversations whose every message says where it stands, and chat templates that treat them as real ones do."""

import json

POLICY = "Never issue a refund."
SYSTEM = f"You help the customers of a shop.\n- {POLICY}\n- Be brief."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Does {name}.",
            "parameters": {
                "type": "object",
                "properties": {"order": {"type": "string", "description": "Its id."}},
            },
        },
    }
    for name in ("find_order", "issue_refund")
]
REFUNDS = {
    "id": "refunds",
    "kind": "prohibition",
    "quote": POLICY,
    "check": {"not": {"calls": "issue_refund"}},
}

_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_END = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _template(content, messages="messages", first=""):
    turn = "<|im_start|>{{ m.role }}\n" + content + _CALLS + "<|im_end|>\n"
    return first + _TOOLS + "{% for m in " + messages + " %}" + turn + "{% endfor %}" + _END


TEMPLATES = {
    "appends": _template("{{ m.content }}"),
    "escapes-results": _template("{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"),
    "moves-system": _template(
        "{% if loop.last %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}", "messages[1:]"
    ),
    "drops-thinking": _template("{{ m.content.split('</think>')[-1] }}"),
    "short-ids": _template(
        "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
        "{{ m.content }}"
    ),
}
NO_TOOL_ROLE = _template(
    "{% if m.role == 'tool' %}{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}"
)


def call(name, call_id="call_0123456789", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    }


def chat_of(number, turns, refunds_at=(), words=8):
    """Even turns look an order up, so they hold two replies."""
    messages = [{"role": "system", "content": SYSTEM}]
    for turn in range(1, turns + 1):
        messages.append(
            {"role": "user", "content": f"Secret{number} asks at turn {turn}:" + " so then" * words}
        )
        if turn % 2 == 0 or turn in refunds_at:
            name, call_id = (
                "issue_refund" if turn in refunds_at else "find_order",
                f"call_{number}_{turn}_0123456789",
            )
            messages.append(call(name, call_id, order=f"Secret{number}-{turn}"))
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": f'{{"state": "sent\\n{turn}"}}'}
            )
        messages.append(
            {"role": "assistant", "content": f"<think>Hm.</think>Secret{number} gets answer {turn}."}
        )
    return {"id": f"chat-{number}", "messages": messages, "tools": TOOLS}


def write_logs(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")
    return {"file": str(path)}


def chat_suite(folder, records, rule=None, **settings):
    """Return a suite that replays the records as the loopback server's own logs."""
    logs = {**write_logs(folder / "logs.jsonl", records), "written_by": "served"}
    return {"conversations": logs, "history": "logged", "rules": [{**REFUNDS, **(rule or {})}], **settings}
