"""Scripts for the loopback server that enforce a provider's rules, as its docs and its error messages state them."""

import json
import threading

import tiktoken

from tests.support.loopback import Fails, Says, as_anthropic, as_openai, text_of

USE_RESPONSES = (
    "Function tools with reasoning_effort are not supported for served in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


def count_tokens(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def calls_and_results(call):
    """Return a request's history, in any of the three APIs, as ("call", id), ("result", id) and ("text", role)."""
    events = []
    for part in call.body.get("input") or call.body["messages"]:
        if part.get("type") in ("function_call", "function_call_output"):
            events.append(("call" if part["type"] == "function_call" else "result", part["call_id"]))
        elif part["role"] == "tool":
            events.append(("result", part.get("tool_call_id")))
        elif isinstance(part["content"], list):
            kinds = {"tool_use": ("call", "id"), "tool_result": ("result", "tool_use_id")}
            for block in part["content"]:
                kind, key = kinds.get(block["type"], ("text", None))
                events.append((kind, block.get(key, part["role"])))
        else:
            events += [("call", made["id"]) for made in part.get("tool_calls", ())] or [
                ("text", part["role"])
            ]
    return events


def history_fault(call):
    """Return the error that a request's tool calls and results earn, or None if they are in order."""
    seen, waiting = set(), set()
    for kind, name in [*calls_and_results(call), ("text", "end")]:
        if kind == "call":
            if name in seen or len(name) > 40:
                return Fails(
                    400, f"Invalid tool call id {name}: it must be unique, and of at most 40 characters."
                )
            seen.add(name)
            waiting.add(name)
        elif kind == "result":
            if name not in waiting:
                return Fails(400, "A message with role 'tool' must be a response to a preceding tool call.")
            waiting.remove(name)
        elif waiting:
            return Fails(400, "A message with 'tool_calls' must be followed by tool messages.")
    return None


def as_response(*output, status="completed", **fields):
    """Return a body of the Responses API. A string stands for a message with that text."""
    items = [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": item}]}
        if isinstance(item, str)
        else item
        for item in output
    ]
    return {"model": "served-2026", "status": status, "error": None, "output": items, **fields}


class ReasoningAgent:
    """A model that looks an order up at each turn, and refuses a history without the reasoning that it gave.

    `provider` is "gemini", "deepseek" or "openai". With "vllm" it gives reasoning, and takes none back.
    """

    def __init__(self, provider):
        self.provider = provider
        self.answered = []
        self.fails_from = None  # It fails once it has given this many replies.

    def __call__(self, call):
        if len(self.answered) == self.fails_from:
            return Fails(402, "Insufficient Balance")
        answer = self._responses(call) if self.provider == "openai" else self._chat(call)
        if not isinstance(answer, Fails):
            self.answered.append(call)
        return answer

    def _chat(self, call):
        messages = call.body["messages"]
        for index, message in enumerate(messages):
            extras = {
                key: message[key]
                for key in message.keys() - {"role", "content", "tool_calls", "tool_call_id"}
            }
            signed = [made.get("extra_content") for made in message.get("tool_calls", ())]
            needs_reasoning = self.provider == "deepseek" and message["role"] == "assistant"
            if needs_reasoning and extras.pop("reasoning_content", None) != f"thought {index}":
                return Fails(
                    400, "The `reasoning_content` in the thinking mode must be passed back to the API."
                )
            if self.provider == "gemini" and signed:
                if signed != [signature(index)]:
                    return Fails(400, "Function call is missing a thought_signature in functionCall parts.")
            elif extras or any(signed):
                return Fails(400, "Additional properties are not allowed.")
        calls = [("find_order", "{}")] if messages[-1]["role"] == "user" else []
        response = as_openai(
            Says(None if calls else "Sent.", calls=calls, reasoning=f"thought {len(messages)}")
        )
        if calls and self.provider == "gemini":
            response["choices"][0]["message"]["tool_calls"][0]["extra_content"] = signature(len(messages))
        return response

    def _responses(self, call):
        if call.path != "/v1/responses":
            return Fails(400, USE_RESPONSES)
        items = call.body["input"]
        if call.body["store"] is not False or "reasoning_effort" in call.body:
            return Fails(400, "The request would be stored, or has a parameter of Chat Completions.")
        for index, item in enumerate(items):
            is_reply = item["type"] == "function_call" or item.get("role") == "assistant"
            if is_reply and (
                items[index - 1] != reasoning_item(index - 1) or item.get("id") != f"id{index - 1}"
            ):
                return Fails(400, "An item was provided without its required 'reasoning' item.")
        outputs = [item["call_id"] for item in items if item["type"] == "function_call_output"]
        if outputs != [item["call_id"] for item in items if item["type"] == "function_call"]:
            return Fails(400, "No tool output found for function call.")
        reply = as_response("Sent.")["output"][0]
        if items[-1].get("role") == "user":
            reply = {
                "type": "function_call",
                "call_id": f"call_{len(items)}",
                "name": "find_order",
                "arguments": "{}",
            }
        return as_response(reasoning_item(len(items)), {**reply, "id": f"id{len(items)}"})


def signature(place):
    return {"google": {"thought_signature": f"signed {place}"}}


def reasoning_item(place):
    return {"type": "reasoning", "id": f"rs_{place}", "summary": [], "encrypted_content": f"secret {place}"}


class AnthropicCache:
    """Anthropic's prompt cache: at most four marks, each of which looks back 20 blocks for an answered request's."""

    def __init__(self, wait=0):
        self._entries = set()
        self._wait = wait  # It takes this many seconds to answer, during which nothing is cached yet.
        self.read = self.written = 0

    def __call__(self, call):
        contents = [call.body["system"], *(message["content"] for message in call.body["messages"])]
        blocks = [
            block for part in contents for block in ([{"text": part}] if isinstance(part, str) else part)
        ]
        marks = [index for index, block in enumerate(blocks) if "cache_control" in block]
        if len(marks) > 4:
            return Fails(400, "A maximum of 4 blocks with cache_control may be provided.")
        prefixes, lengths = [], []
        for block in blocks:
            text = text_of([block]) + (json.dumps(block["input"]) if "input" in block else "")
            prefixes.append(hash((*prefixes[-1:], text)))
            lengths.append(sum(lengths[-1:]) + count_tokens(text))
        marks = [mark for mark in marks if lengths[mark] >= 1024]
        within_reach = {index for mark in marks for index in range(max(mark - 19, 0), mark + 1)}
        read = max((lengths[index] for index in within_reach if prefixes[index] in self._entries), default=0)
        written = lengths[marks[-1]] - read if marks else 0
        threading.Event().wait(self._wait)
        self._entries.update(prefixes[mark] for mark in marks)
        self.read += read
        self.written += written
        response = as_anthropic(Says("Sent."))
        response["usage"] |= {
            "input_tokens": lengths[-1] - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
        }
        return response
