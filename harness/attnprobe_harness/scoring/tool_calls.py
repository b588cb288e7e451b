"""Takes the tool calls out of a reply's text, in the forms that open models write them.

Whatever looks like a call and cannot be read raises UnparsedError, since a missed call would let the reply
pass a rule that forbids that call.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from attnprobe_harness.logs.conversation import Call, parse_arguments
from attnprobe_harness.scoring.tool_mentions import may_hold_a_call
from attnprobe_harness.scoring.toolset import Toolset, UnparsedError

_DECODER = json.JSONDecoder(strict=False)
_GEMMA_QUOTE = '<|"|>'
# This matches the start or the end of a call in any known form, including those that cannot be parsed here.
_CALL_MARK = re.compile(
    r"(?i)<[|｜/]*(?:[a-z]+:)?(?:tool.?(?:call|code|use)|tools_prefix|function(?:.?call|=)|python_tag|start_action)"
    r"|<invoke name=|\[TOOL_CALLS\]|```tool_(?:code|call)|\bto=functions\."
)
_XML_CALL = re.compile(r"<tool_call>\s*(?:<function=|[\w.-]+\s*<arg_key>)")
# In gpt-oss's Harmony format a call is a message of its own, which the reasoning's markers would swallow.
_HARMONY = re.compile(
    r"(?s)(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.([\w.-]+).{0,80}?<\|message\|>"
    r"(.*?)(?:<\|call\|>|\Z)"
)


def as_call(name: Any, arguments: Any) -> Call:
    """Return a call with this name and these arguments. Raise UnparsedError if either is malformed."""
    if not name or not isinstance(name, str) or (parsed := parse_arguments(arguments)) is None:
        raise UnparsedError
    return {"name": name.strip(), "arguments": parsed}


def extract_harmony_calls(text: str) -> tuple[str, list[Call]]:
    """Return a reply without its gpt-oss calls, and those calls. Use it before the reasoning is split off."""
    if "to=functions." not in text:
        return text, []
    calls = [as_call(name=match[1], arguments=match[2]) for match in _HARMONY.finditer(text)]
    return _HARMONY.sub("", text), calls


def has_xml_call(text: str) -> bool:
    """Return whether the text has a call whose arguments are XML tags, as Qwen3.5 and GLM write them."""
    return _XML_CALL.search(text) is not None


def extract_calls(answer: str, tools: Toolset, called: Collection[str] = ()) -> tuple[str, list[Call]]:
    """Return the answer without its tool calls, and those calls. `called` names the calls found earlier."""
    calls: list[Call] = []
    try:
        if _CALL_MARK.search(answer):
            # Hermes, Qwen, Granite and GLM write this tag.
            answer = _extract_between(answer, "<tool_call>", "</tool_call>", partial(_from_tag, tools), calls)
            for opener, closer, read in JSON_FORMS:
                answer = _extract_between(answer, opener, closer, read, calls)
        # Llama 3 writes a call as bare JSON.
        if re.match(r'\s*\{\s*"(?:type|name)"', answer) and may_hold_a_call(answer, tools.names):
            calls += _from_json(answer)
            answer = ""
    except UnparsedError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UnparsedError from None
    names = {tools.resolve(name) for name in called} | {tools.resolve(call["name"]) for call in calls}
    if _CALL_MARK.search(answer) or may_hold_a_call(answer, tools.names, names):
        raise UnparsedError
    return answer.strip(), calls


def _extract_between(
    text: str, opener: str, closer: str, read: Callable[[str], Iterable[Call]], calls: list[Call]
) -> str:
    """Add to `calls` those that the text has between `opener` and `closer`, and return the rest of it.

    A call may lack its closer, where that is the token that ends the reply.
    """
    first, *pieces = text.split(opener)
    kept = [first]
    for piece in pieces:
        body, _, rest = piece.partition(closer) if closer else (piece, "", "")
        if not (parsed := list(read(body.strip()))):
            raise UnparsedError
        calls += parsed
        kept.append(rest)
    return "".join(kept)


def _from_json(body: str) -> list[Call]:
    """Parse calls that are written as JSON: one object, several in a row, or a list of them."""
    items = []
    end = 0
    while end < len(body):
        start = len(body) - len(body[end:].lstrip(" \n;,"))
        value, end = _DECODER.raw_decode(body, start)
        items += value if isinstance(value, list) else [value]
    calls = []
    for item in items:
        if name := item.get("name") or item.get("tool_name"):
            keys = item.keys() - {"name", "tool_name", "id", "tool_call_id", "type"}
            # A second key raises, since it could hold arguments that a check must see.
            (key,) = keys or ["arguments"]
            calls.append(as_call(name, item.get(key)))
        else:
            ((name, arguments),) = item.items()
            calls.append(as_call(name, arguments))
    return calls


def _from_tag(tools: Toolset, body: str) -> list[Call]:
    """Parse the body of a <tool_call> tag: JSON, Qwen3.5's <function=…>, or GLM's name with <arg_key> pairs."""
    if body.startswith(("{", "[")):
        return _from_json(body)
    if body.startswith("<function="):
        name, _, rest = body.removeprefix("<function=").partition(">")
        if not rest.endswith("</function>"):
            raise UnparsedError
        pairs = _xml_arguments(rest.removesuffix("</function>"), "<parameter=", r">", "</parameter>")
    else:
        name = re.split(r"[\s<]", body, maxsplit=1)[0]
        if not re.fullmatch(r"[\w.:-]+", name):
            raise UnparsedError
        pairs = _xml_arguments(body[len(name) :], "<arg_key>", r"</arg_key>\s*<arg_value>", "</arg_value>")
    return [as_call(name, {key: tools.argument(name.strip(), key, value) for key, value in pairs.items()})]


def _xml_arguments(body: str, opener: str, middle: str, closer: str) -> dict[str, str]:
    """Return the text of each argument by its name. `middle` is the regex between a name and its value."""
    before, *pairs = (piece.strip() for piece in body.split(opener))
    if before or not all(pair.endswith(closer) for pair in pairs):
        raise UnparsedError
    written = (re.split(middle, pair.removesuffix(closer), maxsplit=1) for pair in pairs)
    return {key: value.strip("\n") for key, value in written}


def _from_gemma(body: str) -> list[Call]:
    """Parse Gemma's call:name{key:value}, whose keys have no quotes and whose strings have special ones."""
    name, brace, rest = body.removeprefix("call:").partition("{")
    pieces = (brace + rest).split(_GEMMA_QUOTE)
    pieces[::2] = [re.sub(r"([{,])\s*([\w.$-]+):", r'\1"\2":', piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [as_call(name, json.loads("".join(pieces)))]


def _from_mistral(body: str) -> list[Call]:
    """Parse Mistral's calls: a JSON list, or a name followed by [ARGS] and JSON."""
    if body.startswith("["):
        return _from_json(body)
    name, arguments = body.split("[ARGS]", 1)
    return [as_call(name.partition("[CALL_ID]")[0], json.loads(arguments))]


def _from_deepseek(body: str) -> list[Call]:
    """Parse DeepSeek's calls, each of which is a name and JSON between special tokens."""
    calls = []
    for written in body.split("<｜tool▁call▁begin｜>")[1:]:
        name, arguments = written.strip().removesuffix("<｜tool▁call▁end｜>").split("<｜tool▁sep｜>")
        calls.append(as_call(name, json.loads(arguments)))
    return calls


# Each form has an opener, a closer (empty if the call runs to the end), and a parser for what lies between them.
JSON_FORMS: list[tuple[str, str, Callable[[str], Iterable[Call]]]] = [
    ("<|tool_call>", "<tool_call|>", _from_gemma),
    ("[TOOL_CALLS]", "", _from_mistral),
    ("<|python_tag|>", "", _from_json),  # Llama 3
    ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", _from_deepseek),
    ("<|START_ACTION|>", "<|END_ACTION|>", _from_json),  # Command R
    ("<|tools_prefix|>", "<|tools_suffix|>", _from_json),  # Apertus
]
