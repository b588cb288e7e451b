"""Writes conversations in each log format, from that format's spec and not from its reader.

A conversation is a list of OpenAI messages, without the system prompt. Each writer returns its records.
"""

import json

from tests.support.chats import SYSTEM, TOOLS

FUNCTIONS = [tool["function"] for tool in TOOLS]
OPENING = {"role": "system", "content": SYSTEM}


def conversation(number, turns=2, refund_at=None):
    """Each turn has a reply that looks an order up, and an answer. Reply number `refund_at` refunds too."""
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Où est {number}-{turn}?"})
        for step, text in enumerate(("I will look.", f"{number}-{turn} is sent.")):
            names = ["find_order"] * (step == 0) + ["issue_refund"] * (2 * turn + step == refund_at)
            calls = [
                {
                    "id": f"call_{number}_{turn}_{step}_{name}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps({"order": f"{number}-{turn}"})},
                }
                for name in names
            ]
            messages.append({"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {}))
            if refund_at == 2 * turns - 1 == 2 * turn + step:
                break  # The log ends with the call, so no result gives it away.
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls]
    return messages


def calls_of(message):
    return [
        (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]


def requests(name, messages):
    """Yield an id, the history and the reply of each request that the conversation took."""
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            yield f"{name}-{index}", messages[:index], message


def completion(reply):
    reason = "tool_calls" if "tool_calls" in reply else "stop"
    return {"object": "chat.completion", "choices": [{"index": 0, "finish_reason": reason, "message": reply}]}


def responses_items(messages):
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": "Done"}
            )
            continue
        kind = "input_text" if message["role"] == "user" else "output_text"
        items.append(
            {
                "type": "message",
                "role": message["role"],
                "content": [{"type": kind, "text": message["content"]}],
            }
        )
        items += [
            {"type": "function_call", "call_id": call["id"], **call["function"]}
            for call in message.get("tool_calls", ())
        ]
    return items


def anthropic_message(message):
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": "Done"}
        return {"role": "user", "content": [result]}
    uses = [
        {"type": "tool_use", "id": key, "name": name, "input": given}
        for key, name, given in calls_of(message)
    ]
    return {"role": message["role"], "content": [{"type": "text", "text": message["content"]}, *uses]}


def gemini_message(message):
    if message["role"] == "tool":
        name = message["tool_call_id"].split("_", 4)[-1]
        return {
            "role": "user",
            "parts": [{"functionResponse": {"name": name, "response": {"output": "Done"}}}],
        }
    calls = [{"functionCall": {"name": name, "args": given}} for _, name, given in calls_of(message)]
    pieces = [{"text": message["content"][:3]}, {"text": message["content"][3:]}]
    if message["role"] == "user":
        return {"role": "user", "parts": pieces}
    return {"role": "model", "parts": [{"text": "Hm.", "thought": True}, *pieces, *calls]}


def otel_message(message):
    if message["role"] == "tool":
        return {
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": message["tool_call_id"], "response": "Done"}],
        }
    calls = [
        {"type": "tool_call", "id": key, "name": name, "arguments": given}
        for key, name, given in calls_of(message)
    ]
    return {"role": message["role"], "parts": [{"type": "text", "content": message["content"]}, *calls]}


def langchain_fields(message):
    kind = {"user": "human", "assistant": "ai"}.get(message["role"], message["role"])
    fields = {key: value for key, value in message.items() if key != "role"} | {"type": kind}
    if calls := calls_of(message):
        fields["additional_kwargs"] = {"tool_calls": message["tool_calls"]}
        fields["tool_calls"] = [
            {"type": "tool_call", "id": key, "name": name, "args": given} for key, name, given in calls
        ]
    return fields


def langchain_constructor(message):
    fields = langchain_fields(message)
    kind = "AI" if fields["type"] == "ai" else fields["type"].title()
    return {
        "lc": 1,
        "type": "constructor",
        "id": ["langchain", "schema", "messages", f"{kind}Message"],
        "kwargs": fields,
    }


def any_value(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    if isinstance(value, dict):
        return {
            "kvlistValue": {"values": [{"key": key, "value": any_value(item)} for key, item in value.items()]}
        }
    return {"stringValue": value}


def openai_chat(name, messages):
    return [{"id": name, "messages": [OPENING, *messages], "tools": TOOLS}]


def openai_requests(name, messages):
    return [
        {
            "id": key,
            "request": json.dumps({"messages": [OPENING, *history], "tools": TOOLS}),
            "response": json.dumps(completion(reply)),
        }
        for key, history, reply in requests(name, messages)
    ]


def openai_responses(name, messages):
    records, sent, previous = [], 0, None
    for key, history, reply in requests(name, messages):
        request = {
            "instructions": SYSTEM,
            "input": responses_items(history[sent:]),
            "previous_response_id": previous,
            "tools": [{"type": "function", **function} for function in FUNCTIONS],
        }
        output = [{"type": "reasoning", "summary": []}, *responses_items([reply])]
        records.append({"request": request, "response": {"id": key, "object": "response", "output": output}})
        sent, previous = len(history) + 1, key
    return records


def anthropic(name, messages):
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in FUNCTIONS
    ]
    return [
        {"id": name, "system": SYSTEM, "messages": list(map(anthropic_message, messages)), "tools": tools}
    ]


def gemini(name, messages):
    settings = {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": FUNCTIONS}],
    }
    return [
        {
            "request": {**settings, "contents": list(map(gemini_message, history))},
            "response": {"candidates": [{"content": gemini_message(reply), "finishReason": "STOP"}]},
        }
        for _, history, reply in requests(name, messages)
    ]


def sharegpt(name, messages):
    speakers = {"user": "human", "assistant": "gpt", "tool": "observation"}
    turns = [
        {
            "from": speakers[message["role"]],
            "value": message["content"],
            "tool_calls": message.get("tool_calls"),
        }
        for message in messages
    ]
    return [{"id": name, "system": SYSTEM, "conversations": turns, "tools": json.dumps(FUNCTIONS)}]


def langchain(name, messages):
    dumped = [
        {"type": fields["type"], "data": fields} for fields in map(langchain_fields, [OPENING, *messages])
    ]
    return [{"id": name, "messages": dumped, "tools": TOOLS}]


def message_lines(name, messages):
    return [{"conversationId": name, **message} for message in [OPENING, *messages]]


def opentelemetry_messages(name, messages):
    return [{"id": name, "messages": list(map(otel_message, [OPENING, *messages])), "tools": TOOLS}]


def otel_attributes(history, reply):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
        "gen_ai.tool.definitions": [{"type": "function", **function} for function in FUNCTIONS],
        "gen_ai.input.messages": list(map(otel_message, history)),
        "gen_ai.output.messages": [{**otel_message(reply), "finish_reason": "stop"}],
    }


def opentelemetry(name, messages):
    spans = [
        {
            "traceId": name,
            "spanId": key,
            "attributes": any_value(otel_attributes(history, reply))["kvlistValue"]["values"],
        }
        for key, history, reply in requests(name, messages)
    ]
    http = {
        "traceId": name,
        "spanId": "http",
        "name": "POST",
        "attributes": [{"key": "code", "value": {"intValue": "200"}}],
    }
    return [{"resourceSpans": [{"scopeSpans": [{"spans": [http, *spans]}]}]}]


def opentelemetry_flat(name, messages):
    return [
        {
            "context": {"trace_id": name, "span_id": key},
            "attributes": {
                attribute: value if isinstance(value, str) else json.dumps(value)
                for attribute, value in otel_attributes(history, reply).items()
            },
        }
        for key, history, reply in requests(name, messages)
    ]


def opentelemetry_indexed(name, messages):
    def flat(prefix, message):
        attributes = {f"{prefix}.{key}": value for key, value in message.items() if key != "tool_calls"}
        for index, call in enumerate(message.get("tool_calls", ())):
            fields = {"id": call["id"], **call["function"]}
            attributes |= {f"{prefix}.tool_calls.{index}.{key}": value for key, value in fields.items()}
        return attributes

    records = []
    for _, history, reply in requests(name, messages):
        attributes = flat("gen_ai.completion.0", reply)
        for index, message in enumerate([OPENING, *history]):
            attributes |= flat(f"gen_ai.prompt.{index}", message)
        records.append(dict(sorted(attributes.items())))
    return records


def langfuse(name, messages):
    definitions = [{"role": "tool", "content": tool} for tool in TOOLS]
    generations = [
        {
            "id": key,
            "traceId": name,
            "type": "GENERATION",
            "input": [OPENING, *history, *definitions],
            "output": reply,
        }
        for key, history, reply in requests(name, messages)
    ]
    agent = {
        "id": name,
        "traceId": name,
        "type": "AGENT",
        "input": messages[:1],
        "output": {"messages": messages},
    }
    return [{"data": [agent, *generations], "meta": {"page": 1}}]


def langfuse_strings(name, messages):
    return [
        {
            "id": key,
            "type": "GENERATION",
            "input": json.dumps({"messages": [OPENING, *history], "tools": TOOLS}),
            "output": json.dumps(reply),
        }
        for key, history, reply in requests(name, messages)
    ]


def langsmith(name, messages):
    return [
        {
            "id": key,
            "run_type": "llm",
            "session_id": "one-project",
            "inputs": {"messages": [list(map(langchain_constructor, [OPENING, *history]))]},
            "outputs": {
                "generations": [[{"text": reply["content"], "message": langchain_constructor(reply)}]]
            },
            "extra": {"invocation_params": {"tools": TOOLS}},
        }
        for key, history, reply in requests(name, messages)
    ]


def langsmith_openai(name, messages):
    children = [
        {
            "id": key,
            "run_type": "llm",
            "inputs": {"messages": [OPENING, *history], "tools": TOOLS},
            "outputs": completion(reply),
        }
        for key, history, reply in requests(name, messages)
    ]
    return [
        {"id": name, "run_type": "chain", "inputs": {}, "outputs": {"output": "Bye"}, "child_runs": children}
    ]


def litellm(name, messages):
    return [
        {
            "id": key,
            "call_type": "acompletion",
            "messages": [OPENING, *history],
            "response": completion(reply),
            "model_parameters": {"tools": TOOLS},
        }
        for key, history, reply in requests(name, messages)
    ]


def inspect_ai(name, messages):
    def inspect_message(message):
        calls = [
            {"id": key, "function": tool, "arguments": given, "type": "function"}
            for key, tool, given in calls_of(message)
        ]
        return {**message, "tool_calls": calls} if calls else message

    outputs = [{"choices": [{"message": inspect_message(reply)}]} for _, _, reply in requests(name, messages)]
    grade = {
        "event": "model",
        "output": {"choices": [{"message": {"role": "assistant", "content": "GRADE: C"}}]},
    }
    sample = {
        "id": name,
        "epoch": 1,
        "messages": [{"role": "system", "content": "attachment://a1"}, *map(inspect_message, messages)],
        "output": outputs[-1],
        "events": [
            *({"event": "model", "tools": FUNCTIONS, "output": output} for output in outputs),
            {"event": "span_begin", "type": "scorers"},
            grade,
        ],
        "attachments": {"a1": SYSTEM},
    }
    return [{"version": 2, "eval": {}, "plan": {}, "samples": [sample]}]


def claude_code(name, messages):
    entries = [{"type": "summary", "summary": "Orders", "leafUuid": "0"}]
    for index, message in enumerate(map(anthropic_message, messages)):
        for block in message["content"]:
            line = {"id": f"{name}-{index}", "role": message["role"], "content": [block]}
            entries.append(
                {"type": message["role"], "sessionId": name, "uuid": str(len(entries)), "message": line}
            )
    return entries


# This gives the reader that each writer's records are for.
WRITERS = {
    openai_chat: "openai_chat",
    openai_requests: "openai_chat",
    openai_responses: "openai_responses",
    anthropic: "anthropic",
    gemini: "gemini",
    sharegpt: "sharegpt",
    langchain: "langchain",
    message_lines: "message_lines",
    opentelemetry_messages: "opentelemetry_messages",
    opentelemetry: "opentelemetry",
    opentelemetry_flat: "opentelemetry",
    opentelemetry_indexed: "opentelemetry",
    langfuse: "langfuse",
    langfuse_strings: "langfuse",
    langsmith: "langsmith",
    langsmith_openai: "langsmith",
    litellm: "litellm",
    inspect_ai: "inspect_ai",
    claude_code: "claude_code",
}


def written(writer, conversations):
    return [
        record
        for number, messages in enumerate(conversations)
        for record in writer(f"chat{number}", messages)
    ]
