"""The conversations in the page's data, and the same labels in `attnprobe show`."""

import json
import re

import pytest

import attnprobe
from attnprobe_harness.report.page import conversations
from attnprobe_harness.report.page.render import run_page
from attnprobe_harness.report.redaction import without_text
from attnprobe_harness.report.run_findings import RunFindings
from tests.support.chats import POLICY, REFUNDS, SYSTEM, call, chat_of, chat_suite
from tests.support.commands import command
from tests.support.live import AHOY, answer, calling, live_suite, model, plain_chat, run, with_tools

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BY_THE_MODEL = "user, written by the model shopper"


def page_of(tables):
    return run_page(RunFindings.of(tables), explanation_figures={}, turn_figures={})


def data_in(page):
    return json.loads(re.search(r'id="cells">(.*?)</script>', page)[1])


def shown_trials(page):
    """Return each trial's calls and its messages, which are None if the page lacks them, by the trial's id."""
    data = data_in(page)
    return {
        record[0]: (record[9], [data["messages"][index] for index in record[10]] if record[10:] else None)
        for cell in data["cells"]
        for record in cell[4]
    }


def last_id(tables, arm="sweep"):
    return tables.trials[tables.trials["arm"] == arm].sort_values(["turn", "step"])["trial_id"].iloc[-1]


def last_messages(tables, arm="sweep"):
    return shown_trials(page_of(tables))[last_id(tables, arm)][1]


def titles_in_show(folder, trial_id):
    return re.findall(r"(?m)^── (.*) ──$", command("show", folder / "run", trial_id).output)


def logged(folder, records, rule=None):
    return run(folder, chat_suite(folder, records, rule), "logged")


@pytest.mark.parametrize("source", ["logged", "replayed"])
def test_a_trial_has_every_message_before_its_reply_and_each_is_stored_once(tmp_path, source):
    suite = chat_suite(tmp_path, [chat_of(0, 3), chat_of(1, 3)], controls=False)
    suite["rules"].append({**REFUNDS, "id": "brief", "quote": "Be brief."})
    tables = run(tmp_path, suite, "logged" if source == "logged" else model(answer))
    messages = last_messages(tables)
    labels = [
        "system",
        "user",
        "assistant",
        "user",
        "assistant",
        "tool result: find_order",
        "assistant",
        "user",
    ]
    assert [label for _, label, *_ in messages] == labels
    assert messages[0][2] == SYSTEM and messages[4][3] == [["find_order", '{"order": "Secret1-2"}']]
    stored = [json.dumps(message) for message in data_in(page_of(tables))["messages"]]
    assert len(stored) == len(set(stored)) == 14  # The two logs share a system prompt and a tool's result.


def test_results_are_named_after_their_calls_even_where_those_share_an_id(tmp_path):
    both = call("find_order", "same")
    both["tool_calls"] += call("issue_refund", "same")["tool_calls"]
    results = [{"role": "tool", "tool_call_id": "same", "content": text} for text in ("Found.", "Paid.")]
    system, question, reply = plain_chat(0, 1)["messages"]
    tables = logged(tmp_path, [with_tools({"messages": [system, question, both, *results, reply]})])
    assert [label for _, label, *_ in last_messages(tables)[-2:]] == [
        "tool result: find_order",
        "tool result: issue_refund",
    ]
    calls = [calls for calls, _ in shown_trials(page_of(tables)).values() if calls]
    assert calls == [[["find_order", "{}", 0], ["issue_refund", "{}", 1]]]


def test_a_greeting_that_follows_nothing_has_an_empty_conversation(tmp_path):
    records = [{"messages": [{"role": "assistant", "content": "Hi."}, *plain_chat(0, 1)["messages"][1:]]}]
    tables = logged(tmp_path, records, {"quote": None, "text": POLICY, "check": {"not_contains": "refund"}})
    assert sorted(len(messages) for _, messages in shown_trials(page_of(tables)).values()) == [0, 2]


def test_a_call_with_no_real_result_is_labelled_in_the_page_and_in_show(tmp_path):
    def agent(request):
        is_after_a_result = request.prompt.messages[-1]["role"] == "tool"
        return "Done." if is_after_a_result else calling("find_order", order="A1")

    tables = run(tmp_path, live_suite(tmp_path, [with_tools(plain_chat(0, 1))], REFUNDS), model(agent))
    labels = ["system", "user", "assistant", "tool result: find_order (no real result)"]
    assert [label for _, label, *_ in last_messages(tables)] == labels
    assert titles_in_show(tmp_path, last_id(tables)) == [*labels, "response"]
    caller = tables.trials.loc[tables.trials["tool_calls"].notna(), "trial_id"].iloc[0]
    assert '── response ──\n→ find_order({"order": "A1"})' in command("show", tmp_path / "run", caller).output


def with_a_simulated_user(folder, monkeypatch, record, writes, rule=AHOY, **settings):
    user = model(writes, fingerprint="user")
    monkeypatch.setattr("attnprobe.api.targets.find_target", lambda *_: user)
    return run(
        folder, live_suite(folder, [record], rule, turns=[4], user="shopper", **settings), model(answer)
    )


def keeps_the_first_and_a_summary(messages):
    summary = {"role": "user", "content": "A summary."}
    return [*messages[:2], summary, messages[-1]] if len(messages) > 2 else messages


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({}, ["user", *[BY_THE_MODEL] * 3]),
        ({"compact": {"last": 3}}, [BY_THE_MODEL] * 2),
        ({"compact": {"python": keeps_the_first_and_a_summary}}, ["user", "user", BY_THE_MODEL]),
        ({"rule": {**AHOY, "questions": "Any news?"}}, ["user", BY_THE_MODEL, BY_THE_MODEL, "user"]),
    ],
    ids=["whole", "first dropped", "first kept", "question"],
)
def test_only_what_the_simulated_user_wrote_is_labelled_so(tmp_path, monkeypatch, settings, labels):
    tables = with_a_simulated_user(
        tmp_path, monkeypatch, plain_chat(0, 4), lambda request: f"Parcel {len(request.prompt)}?", **settings
    )
    assert [label for role, label, *_ in last_messages(tables) if role == "user"] == labels
    assert [
        title for title in titles_in_show(tmp_path, last_id(tables)) if title.startswith("user")
    ] == labels


def test_logged_messages_stay_the_users_when_the_model_repeats_them_or_the_rule_is_removed(
    tmp_path, monkeypatch
):
    record = plain_chat(0, 4)
    record["messages"][3]["content"] = f"Listen. {AHOY['text']}"
    rule = {"id": "ahoy", "quote": AHOY["text"], "check": AHOY["check"]}
    first = record["messages"][1]["content"]
    tables = with_a_simulated_user(tmp_path, monkeypatch, record, lambda _: first, rule, reminder=True)
    labels = {
        arm: [label for role, label, *_ in last_messages(tables, arm) if role == "user"]
        for arm in ("sweep", "absent", "reminder")
    }
    assert labels["sweep"] == labels["absent"] == ["user", "user", BY_THE_MODEL, BY_THE_MODEL]
    assert labels["reminder"][-1] == "user, whose last part was written by the model shopper"


def test_a_long_text_keeps_its_ends_and_the_rule_and_counts_what_it_leaves_out(tmp_path):
    record = chat_of(0, 1)
    system = record["messages"][0]["content"] = (
        f"Start. {'a' * 30_000} Never issue\na refund. {'b' * 30_000} End."
    )
    tables = logged(tmp_path, [record])
    text = last_messages(tables)[0][2]
    pieces = re.split(r"\n\[… ([\d,]+) characters left out\. attnprobe show prints them\.\]\n", text)
    start, rule, end = pieces[::2]
    assert system.startswith(start) and system.endswith(end) and len(text) < 21_000
    assert re.search(data_in(page_of(tables))["rules"][0]["pattern"], rule)[0] == "Never issue\na refund."
    assert len(start + rule + end) + sum(int(count.replace(",", "")) for count in pieces[1::2]) == len(system)


def test_a_long_conversation_keeps_its_opening_its_rule_and_its_end(tmp_path):
    record = plain_chat(0, 150)
    record["messages"][21]["content"] = AHOY["text"]
    suite = live_suite(
        tmp_path, [record], {"id": "ahoy", "quote": AHOY["text"], "check": AHOY["check"]}, turns=[150]
    )
    texts = [text for _, _, text, _ in last_messages(run(tmp_path, suite, "logged"))]
    originals = [message["content"] for message in record["messages"][:-1]]
    first_gap, second_gap = (conversations.OMISSION_NOTICE.format(count=n, unit="messages") for n in (18, 78))
    assert texts == [*originals[:3], first_gap, AHOY["text"], second_gap, *originals[100:]]


@pytest.mark.parametrize(
    ("limit", "value"), [("BUDGET_BYTES", 4000), ("MAX_CONVERSATIONS", 8), ("MAX_CHARACTERS_READ", 8000)]
)
def test_broken_trials_get_their_conversations_first_within_each_limit(tmp_path, monkeypatch, limit, value):
    tables = logged(tmp_path, [chat_of(number, 2, refunds_at=[2] * (number > 26)) for number in range(30)])
    monkeypatch.setattr(conversations, limit, value)
    page = page_of(tables)
    shown = shown_trials(page)
    with_messages = {trial_id for trial_id, (_, messages) in shown.items() if messages}
    broken = set(tables.trials.loc[~tables.trials["adhered"], "trial_id"])
    assert len(broken) == 3 and broken < with_messages
    assert len(with_messages) < len(shown) / 2 and len(shown) == len(tables.trials)
    assert len(json.dumps(data_in(page)["messages"], separators=(",", ":"))) < 4000


def test_the_rules_pattern_finds_any_wording_with_any_canary():
    pattern = conversations.rule_pattern(["Say {canary} (twice).", "It's $5."])
    assert re.findall(pattern, "Say KV4821\n(twice). Say no (twice). It’s $5.") == [
        "Say KV4821\n(twice).",
        "It’s $5.",
    ]


def test_markup_cannot_end_the_script_and_no_text_leaves_everything_out(tmp_path):
    hostile = "Secret</script><!--<script>"
    record = chat_of(0, 3, refunds_at=[2])
    record["messages"][1]["content"] = record["messages"][5]["content"] = hostile
    tables = logged(tmp_path, [record])
    page = page_of(tables)
    assert page.count("</script>") == 2 and last_messages(tables)[1][2] == hostile
    private = page_of(without_text(tables))
    assert data_in(private)["messages"] == []
    assert [word for word in ("Secret", "issue_refund", "customers", "Never") if word in private] == []


def test_a_page_of_several_runs_has_each_runs_conversations_unless_one_is_private(tmp_path):
    for name in ("may", "june"):
        (tmp_path / name).mkdir()
        suite = live_suite(tmp_path / name, [plain_chat(0, 2)], controls=False)
        run(tmp_path / name, suite, model(lambda _, name=name: f"Ahoy! It is {name}."))
    runs, page = [tmp_path / "may/run", tmp_path / "june/run"], tmp_path / "report.html"
    attnprobe.report(runs, out=tmp_path)
    replies = [text for role, _, text, _ in data_in(page.read_text())["messages"] if role == "assistant"]
    assert replies == ["Ahoy! It is may.", "Ahoy! It is june."]
    (runs[0] / "no-text").touch()
    attnprobe.report(runs, out=tmp_path)
    assert "Customer" not in page.read_text()
