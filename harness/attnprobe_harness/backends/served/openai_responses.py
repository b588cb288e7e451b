"""Writes requests for OpenAI's Responses API, and reads its responses. Nothing is stored on the server."""

from collections.abc import Collection, Iterator
from typing import Any

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.backends.served.openai_api import OpenAIApi
from attnprobe_harness.backends.served.provider import Completion
from attnprobe_harness.backends.served.requirements import Requirement
from attnprobe_harness.logs.conversation import NO_ARGUMENTS, Message
from attnprobe_harness.prompts.reasoning_state import REASONING_STATE, ReasoningState

Item = dict[str, Any]  # This is one part of a request's input or of a response's output.

# These parameters of Chat Completions are fields of an object here.
NESTED_PARAMS = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
# These items hold nothing that the model said or did.
WORDLESS_TYPES = ("reasoning", "mcp_list_tools", "compaction")
CALL_TYPES = ("mcp_approval_request", "program")  # These are calls too, although their names do not say so.


class OpenAIResponses(OpenAIApi):
    """The format in which OpenAI's reasoning models take tools. vLLM and llama.cpp copy it."""

    chat_path = "/responses"
    optional = ("temperature", "top_p", "top_k", "min_p", "seed", "include")

    @property
    def params(self) -> dict[str, Any]:
        params: dict[str, Any] = dict(self._entry.params)
        for name, (parent, field) in NESTED_PARAMS.items():
            if (value := params.pop(name, None)) is not None:
                params[parent] = {field: value, **(params.get(parent) or {})}
        # These decide what is tested and what it may cost, so they are never the entry's.
        return {name: value for name, value in params.items() if name not in ("input", "max_output_tokens")}

    def body(
        self, request: Request, refused: Collection[str], required: Collection[Requirement]
    ) -> dict[str, Any]:
        body = {
            "model": self._entry.model,
            "input": list(_input_items(self._messages(request, required))),
            "tools": [_function_tool(tool["function"]) for tool in request.prompt.tools or ()] or None,
            "max_output_tokens": request.max_tokens,
            "temperature": 0,
            **request.sampling.as_data(),
            "seed": None if self._hosted else request.seed,  # Only the copies of this API take one.
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "chat_template_kwargs": self._entry.chat_template_kwargs or None,
        }
        if request.schema is not None:
            body["text"] = {"format": {"type": "json_schema", **self._described_schema(request.schema)}}
        return body

    @staticmethod
    def read(response: Any) -> Completion:
        if response.get("error"):
            raise LookupError("The response has failed.")
        output = response["output"]
        usage = response.get("usage") or {}
        cache_usage = usage.get("input_tokens_details") or {}
        refusal = "".join(part["refusal"] for part in _parts(output, "message") if part["type"] == "refusal")
        thoughts = _parts(output, "reasoning") or _parts(output, "reasoning", key="summary")
        # With nothing stored, the server could not look up reasoning that is not given back encrypted.
        items = [item for item in output if item["type"] != "reasoning" or item.get("encrypted_content")]
        has_state = any(item.get("encrypted_content") or item.get("phase") for item in items)
        return Completion(
            text=_text_of(output) or refusal or None,
            finish_reason=_finish_reason(response),
            reasoning="\n".join(part["text"] for part in thoughts) or None,
            prompt_tokens=usage.get("input_tokens"),
            cached_tokens=cache_usage.get("cached_tokens"),
            written_tokens=cache_usage.get("cache_write_tokens"),
            completion_tokens=usage.get("output_tokens"),
            total_tokens=usage.get("total_tokens"),
            calls=tuple(_raw_call(item) for item in output if _is_call(item)),
            unread=next(_unread_types(output), None),
            refused=bool(refusal),
            reasoning_state=ReasoningState(items=items) if has_state else None,
        )


def _finish_reason(response: dict[str, Any]) -> str | None:
    """Return why the response ended. It is whole only if its messages and its calls of functions are too."""
    reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
    if reason not in (None, "completed"):
        return reason
    statuses = (
        item.get("status") for item in response["output"] if item["type"] in ("message", "function_call")
    )
    return "incomplete" if "incomplete" in statuses else reason


def _is_call(item: Item) -> bool:
    return item["type"].endswith("_call") or item["type"] in CALL_TYPES


def _unread_types(output: list[Item]) -> Iterator[str]:
    """Yield the type of each item, and of each part of a message, that is neither read nor known to be wordless."""
    for item in output:
        is_result = item["type"].endswith("_output")  # This comes from one of the provider's own tools.
        if not (item["type"] in ("message", *WORDLESS_TYPES) or _is_call(item) or is_result):
            yield item["type"]
    for part in _parts(output, "message"):
        if part["type"] not in ("output_text", "refusal", "reasoning_text"):
            yield str(part["type"])


def _parts(items: list[Item], item_type: str, key: str = "content") -> list[dict[str, Any]]:
    return [part for item in items if item["type"] == item_type for part in item.get(key) or ()]


def _text_of(output: list[Item]) -> str:
    """Return all that the user would see. A reply may have several messages, such as a remark and then an answer."""
    texts = (
        "".join(part["text"] for part in _parts([item], "message") if part["type"] == "output_text")
        for item in output
    )
    return "\n\n".join(filter(None, texts))


def _raw_call(item: Item) -> tuple[Any, Any]:
    """Return a call's name and arguments. A call of one of the provider's own tools is named by its type."""
    arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
    return item.get("name") or item["type"], arguments


def _function_tool(function: dict[str, Any]) -> Item:
    # Unlike Chat Completions, this API makes a tool strict by default, which would make each argument required.
    parameters = function.get("parameters") or NO_ARGUMENTS
    return {"type": "function", "strict": False, **function, "parameters": parameters}


def _input_items(messages: list[Message]) -> Iterator[Item]:
    """Convert messages from the format of Chat Completions."""
    sent_ids: dict[str, str] = {}  # For each call's id in the messages, this is the one that it is sent with.
    for message in messages:
        content = message["content"]
        if message["role"] == "assistant":
            items = _items_as_returned(message, taken_ids=sent_ids.values()) or _reply_items(message)
            call_ids = [item["call_id"] for item in items if item["type"] == "function_call"]
            sent_ids.update(
                zip((call["id"] for call in message.get("tool_calls", ())), call_ids, strict=True)
            )
            yield from items
            continue
        if isinstance(content, list):
            content = [{**block, "type": "input_text"} for block in content]
        if message["role"] == "tool":
            call_id = message.get("tool_call_id", "")
            yield {
                "type": "function_call_output",
                "call_id": sent_ids.get(call_id, call_id),
                "output": content,
            }
        else:
            yield {"type": "message", "role": message["role"], "content": content}


def _items_as_returned(reply: Message, taken_ids: Collection[str]) -> list[Item]:
    """Return the items in which the server gave this reply, or none if they no longer say what the message does.

    The API refuses a reasoning item without the very item that followed it, so they are sent together or not at all.
    """
    items: list[Item] = reply.get(REASONING_STATE, {}).get("items", [])
    call_ids = [item["call_id"] for item in items if item["type"] == "function_call"]
    has_the_calls = (
        len(set(call_ids).difference(taken_ids)) == len(call_ids) == len(reply.get("tool_calls", ()))
    )
    return items if has_the_calls and _text_of(items).strip() == _plain_text(reply).strip() else []


def _reply_items(reply: Message) -> list[Item]:
    """Return a reply as its message and its calls."""
    text = _plain_text(reply)
    calls = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in reply.get("tool_calls", ())
    ]
    message = {"type": "message", "role": "assistant", "content": text}
    return [message, *calls] if text or not calls else calls


def _plain_text(reply: Message) -> str:
    """Return a reply's text without any cache mark, which this API takes only on input."""
    content = reply["content"]
    return content if isinstance(content, str) else "".join(block["text"] for block in content)
