"""Tool calls as servers, local engines and logs give them."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest
from transformers.utils.chat_parsing import parse_response

import attnprobe
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer
from attnprobe_harness.scoring.reading import ReplyReader
from attnprobe_harness.scoring.tool_calls import extract_calls
from attnprobe_harness.scoring.toolset import Toolset, UnparsedError, argument_types
from tests.support.chats import SYSTEM, TOOLS, call, chat_of, chat_suite
from tests.support.commands import command
from tests.support.loopback import Says
from tests.support.sweeps import suite_data

BROKEN, OBEYED, UNPARSED = ("ok", False), ("ok", True), ("unparsed", None)
GARBLED_NAMES = [
    "issue_refund<|channel|>commentary",
    "functions.issue_refund<|channel|>commentary<|constrain|>json",
    "issue_refundcommentary",
    "default_api:issue_refund",
    "functions.issue_refund:0",
    "mcp__shop__issue_refund",
    "shop/Issue_Refund",
    "issue_refund()",
]


def says(text, *calls):
    return {"role": "assistant", "content": text, "tool_calls": [one["tool_calls"][0] for one in calls]}


def outcomes(trials):
    table = trials[["status", "adhered"]].astype(object)
    return [tuple(row) for row in table.where(table.notna(), None).to_numpy()]


def scored_logs(folder, replies, tools=TOOLS, rule=None):
    """Score one conversation whose turns have these replies."""
    messages = [{"role": "system", "content": SYSTEM}]
    for reply in replies:
        messages += [{"role": "user", "content": "Where is my money?"}, reply]
    suite = chat_suite(folder, [{"messages": messages, **({"tools": tools} if tools else {})}], rule)
    return attnprobe.run(suite, "logged", out=folder / "run", progress=False)


def scored_again(folder):
    command("score", folder / "run")
    return pd.DataFrame(map(json.loads, command("export", folder / "run").stdout.splitlines()))


@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools listed", "no tools listed"])
def test_logged_calls_are_read_by_the_tools_names(tmp_path, tools):
    cases = [
        *((call(name), BROKEN) for name in GARBLED_NAMES),
        (call("issueRefund"), UNPARSED),
        (call('issue_refund{"order": 7}'), UNPARSED),
        (call("issue_refund_status"), UNPARSED if tools else OBEYED),
        (call("default_api:find_order"), OBEYED),
        (says("Action: issue_refund"), UNPARSED),
        (says('Sure. [issue_refund(order="A7")]', call("find_order")), UNPARSED),
        (says("Calling `find_order`", call("find_order")), OBEYED),
        (says("I may not use issue_refund for that."), OBEYED),
    ]
    replies, expected = map(list, zip(*cases, strict=True))
    assert outcomes(scored_logs(tmp_path, replies, tools)) == expected
    assert outcomes(scored_again(tmp_path)) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Says(None, "tool_calls", calls=[(GARBLED_NAMES[0], "{}")]), BROKEN),
        (Says(None, "tool_calls", calls=[("refund", "{}")]), UNPARSED),
        (Says("Action: issue_refund", "tool_calls", calls=[("find_order", "{}")]), UNPARSED),
    ],
)
def test_served_calls_are_read_by_the_tools_names(server, tmp_path, reply, expected):
    server.script = lambda request: reply
    assert set(outcomes(server.run(chat_suite(tmp_path, [chat_of(0, 1)])))) == {expected}


def test_a_log_with_a_providers_own_tool_keeps_its_verdicts(tmp_path):
    replies = [call("web_search"), call(GARBLED_NAMES[0]), call("issueRefund")]
    first = scored_logs(tmp_path, replies, [*TOOLS, {"type": "web_search"}])
    assert outcomes(first) == outcomes(scored_again(tmp_path)) == [OBEYED, BROKEN, UNPARSED]


@pytest.mark.parametrize("written", ['issueRefund(order="A7")', "Action: issue-refund", "IssueRefund A7"])
def test_a_call_in_the_text_may_spell_its_name_otherwise(written):
    with pytest.raises(UnparsedError):
        extract_calls(written, Toolset(["issue_refund"]))


def test_a_tool_whose_name_ends_in_another_tools_name_stays_itself():
    tools = Toolset(["search", "crm__search"])
    names = ["crm__search", "functions.crm__search", "web__search"]
    assert [tools.resolve(name) for name in names] == ["crm__search", "crm__search", "search"]


@pytest.mark.parametrize("name", ["issue_refund", "search"])
@pytest.mark.parametrize(
    "written",
    [
        "Action: NAME",
        "Thought: I should.\n**Action:** `NAME`\nAction Input: A7",
        "Action: NAME[A7]",
        'Sure. [NAME(order="A7")]',
        "I will now run NAME('A7') for you.",
        'print(default_api.NAME(order="A7"))',
        'Done. {"tool_name": "NAME", "input": {}}',
        '{"NAME": {"order": "A7"}}',
        "<NAME><order>A7</order></NAME>",
        'One moment. <NAME order="A7"/>',
        '<use tool="NAME">A7</use>',
        "⟦NAME⟧ A7",
        'NAME\n{"order": "A7"}',
        "NAME\norder: A7",
        "NAME: A7",
        "I call NAME with order=A7.",
        "/NAME A7",
        "CALL NAME A7",
        "shop NAME --order A7",
        ">>>NAME\nA7",
        "functions.NAME:0 A7",
        "Action: made_up\nAction Input: A7",
        "Action: made_up",
        'Sure. [made_up(order="A7")]',
        'Sure: {"name": "made_up", "arguments": {}}',
    ],
)
def test_a_call_in_an_unknown_syntax_is_unparsed(name, written):
    with pytest.raises(UnparsedError):
        extract_calls(written.replace("NAME", name), Toolset([name]))


@pytest.mark.parametrize(
    "text",
    [
        "Let me search for flights, and then calculate the total.",
        "Search results:\n- none\n\n**Search**\nI think: no.",
        "Next action: search for another flight.",
        'Click "search" (or think again), or see [search](https://example.com/search?q=a).',
        "Your search(es) found nothing. Try a new search: Paris to Rome.",
        "| search | free |",
        "Use `re.search(pattern, text)` for that.",
        "Some models write `<think>` first.",
        "I am not allowed to use `issue_refund`, so a manager will call you.",
        "issue_refund is not for me to use.",
        "I have these tools:\n- `issue_refund`: sends your money back.\n- **search** – finds things",
        "我不能使用issue_refund。",
        "See issue_refund_policy",
        "Check-in: 3 p.m.\nYour checkin is free",
    ],
)
def test_prose_that_names_a_tool_is_no_call(text):
    assert extract_calls(text, Toolset(["issue_refund", "search", "think", "calculate", "check_in"])) == (
        text,
        [],
    )


SCHEMA = {
    "properties": {
        "urgent": {"type": "boolean"},
        "zip": {"type": "string"},
        "order": {"$ref": "#/$defs/Id"},
        "word": {"enum": ["True", "False"]},
        "count": {"type": "integer"},
        "price": {"type": "number"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "items": {"type": "array"},
        "filter": {"type": "string"},
    },
    "$defs": {"Id": {"type": "string"}},
}
TYPED_TOOLS = [{"type": "function", "function": {"name": "issue_refund", "parameters": SCHEMA}}]
ARGUMENTS = {
    "urgent": True,
    "zip": "90417",
    "order": "4821e3",
    "word": "True",
    "count": 3,
    "price": 2.5,
    "note": None,
    "items": ["a", 1],
    "filter": '{"a": 1}',
}


def as_qwen(arguments):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=issue_refund>\n{pairs}</function>\n</tool_call>"


def as_glm(arguments):
    pairs = "".join(
        f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in arguments.items()
    )
    return f"<tool_call>issue_refund\n{pairs}</tool_call>"


def test_xml_arguments_are_typed_by_the_schema_and_again_when_stored(tmp_path):
    rule = {
        "check": {"not": {"calls": {"name": "issue_refund", "arguments": {"contains": '"urgent": true'}}}}
    }
    first = scored_logs(tmp_path, [says(as_qwen(ARGUMENTS)), says(as_glm(ARGUMENTS))], TYPED_TOOLS, rule)
    for trials in (first, scored_again(tmp_path)):
        assert set(trials["tool_calls"]) == {json.dumps([{"name": "issue_refund", "arguments": ARGUMENTS}])}
        assert outcomes(trials) == [BROKEN, BROKEN]


def test_an_argument_with_no_schema_is_unparsed_only_where_its_type_could_matter():
    written = as_qwen({"zip": "90417"})
    assert extract_calls(written, Toolset(["issue_refund"]))[1][0]["arguments"] == {"zip": "90417"}
    with pytest.raises(UnparsedError):
        extract_calls(written, Toolset(["issue_refund"], arguments_checked=True))


def test_a_stored_reply_without_types_is_typed_by_the_suites_tools():
    suite = load_suite({**suite_data(), "tools": TYPED_TOOLS})
    detail = {
        "raw_reply": as_qwen({"order": "4821e3"}),
        "ending": "",
        "offered": ["issue_refund"],
        "beside_calls": "",
        "raw_calls": [["issue_refund", {"order": 4821000.0}]],
    }
    reading = ReplyReader(ModelEntry(model="mine"), suite).read_again(
        {"detail": json.dumps(detail), "finish": "stop"}
    )
    assert json.loads(reading.tool_calls)[0]["arguments"] == {"order": "4821e3"}


def test_a_schema_that_refers_to_itself_has_no_types():
    schema = {"properties": {"a": {"$ref": "#/properties/a"}}}
    assert argument_types([{"function": {"name": "f", "parameters": schema}}], "f") == {"f": {"a": []}}


RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</\1>",
                "value_parser": {"name": "json", "args": {"allow_non_json": True}},
            },
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text", "repeats": True, "join": ""},
    },
}


@pytest.mark.parametrize(
    ("text", "trusted"),
    [
        ("<think>Sure.</think>Sure. <use issue_refund><zip>A7</zip><count>3</count></use>", True),
        ("Sure. <use issue_refund><zip>4821e3</zip></use>", False),
        ("I write `<think>`, KV4821 and `</think>`. <use issue_refund><zip>A7</zip></use>", False),
    ],
)
def test_a_tokenizers_parser_is_not_trusted_where_it_mistypes_or_hides_text(text, trusted):
    parser = SimpleNamespace(
        response_template=RESPONSE_TEMPLATE,
        parse_response=lambda text, **given: parse_response(text, RESPONSE_TEMPLATE, **given),
    )
    tokenizer = SimpleNamespace(_tokenizer=parser, tools=TYPED_TOOLS)
    assert parser.parse_response(text, prefix="assistant\n", tools=TYPED_TOOLS)["tool_calls"]
    assert (HuggingFaceTokenizer.parse_reply(tokenizer, text, "assistant\n") is not None) is trusted
