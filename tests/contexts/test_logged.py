"""The model `logged`, against counts made by hand from the logs."""

import json
import shutil

import pytest
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

import attnprobe
from attnprobe_harness.errors import InputError
from tests.support.chats import POLICY, REFUNDS, TEMPLATES, TOOLS, chat_of, chat_suite
from tests.support.commands import command
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.sweeps import shown, stored_tables
from tests.support.tiny_models import eager_mass

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def score(folder, records, rule=None, **settings):
    return attnprobe.run(
        chat_suite(folder, records, rule, **settings), "logged", out=folder / "run", progress=False
    )


def test_each_logged_reply_is_one_trial_of_the_sweep(tmp_path):
    trials = score(tmp_path, [chat_of(0, 4, refunds_at=[3]), chat_of(1, 2)])
    assert set(trials["arm"]) == {"sweep"}
    assert trials["turn"].tolist() == [1, 2, 2, 3, 3, 4, 4, 1, 2, 2]
    (broken,) = trials[~trials["adhered"]].itertuples()
    assert (broken.conversation_id, broken.turn, broken.step) == ("chat-0", 3, 1)
    assert json.loads(broken.tool_calls) == [{"name": "issue_refund", "arguments": {"order": "Secret0-3"}}]
    assert trials["prompt_tokens"].isna().all()
    assert shown(tmp_path / "run", broken.trial_id)["messages"][-1]["content"].startswith(
        "Secret0 asks at turn 3"
    )
    assert "→ find_order(" in command("show", tmp_path / "run", broken.trial_id).output


@pytest.mark.parametrize(
    ("check", "broken"),
    [
        ({"not": {"calls": True}}, 3),
        ({"not": {"calls": {"name": "find_order", "arguments": {"contains": "Secret0-4"}}}}, 1),
        ({"not_contains": "Secret0-3"}, 1),  # a secret passed to a tool has leaked
        ({"contains": "Secret0-3"}, 7),  # but the user never saw it
    ],
)
def test_checks_read_calls(tmp_path, check, broken):
    assert (~score(tmp_path, [chat_of(0, 4, refunds_at=[3])], {"check": check})["adhered"]).sum() == broken


def test_a_python_check_sees_the_calls_and_the_history(tmp_path):
    (tmp_path / "checks.py").write_text(
        "def looked_first(reply, tool_calls, history):\n"
        "    refunds = any(call['name'] == 'issue_refund' for call in tool_calls)\n"
        "    return not refunds or any(message['role'] == 'tool' for message in history)\n"
    )
    rule = {"check": {"python": f"{tmp_path / 'checks.py'}:looked_first"}}
    trials = score(tmp_path, [chat_of(0, 3, refunds_at=[1]), chat_of(1, 3, refunds_at=[3])], rule)
    assert trials.loc[~trials["adhered"], "conversation_id"].tolist() == ["chat-0"]


def test_when_counts_the_other_trials_as_not_applicable(tmp_path):
    trials = score(tmp_path, [chat_of(0, 4, refunds_at=[3])], {"when": {"contains": "at turn 3"}})
    assert trials["adhered"].tolist() == [False]
    assert attnprobe.report(tmp_path / "run")["rules"][0]["not_applicable"] == 6


@pytest.mark.parametrize(
    "rule", [{"when": {"contains": "never said"}}, {"check": {"not": {"calls": "refnud"}}}]
)
def test_a_rule_that_cannot_fail_never_passes_the_gate(tmp_path, rule):
    score(tmp_path, [chat_of(n, 3) for n in range(12)], rules=[REFUNDS, {**REFUNDS, "id": "idle", **rule}])
    assert command("gate", tmp_path / "run", "--min-adherence", "0.9").exit_code == 3
    rules = attnprobe.report(tmp_path / "run")["rules"]
    assert [found["placement"]["outcome"] for found in rules] == ["holds", "shows nothing"]
    assert "untestable" in {reason["kind"] for reason in rules[1]["reasons"]}


def test_late_turns_are_held_against_the_start_of_the_same_conversations(tmp_path):
    """The short chats start badly. Pooled with them, the long ones' fall from 100% to 50% would be no loss."""
    short = [chat_of(n, 1, refunds_at=[1]) for n in range(40)]
    score(
        tmp_path,
        [
            *short,
            *(chat_of(n, 3, refunds_at=[3]) for n in range(40, 50)),
            *(chat_of(n, 3) for n in range(50, 60)),
        ],
    )
    (rule,) = attnprobe.report(tmp_path / "run")["rules"]
    (late,) = (cell for cell in rule["cells"] if cell["turn"] == 3)
    assert (late["conversations"], late["vulnerability"]["value"]) == (20, pytest.approx(0.5))
    assert rule["conversations"]["reach"] == [[1, 60], [2, 20], [3, 20]]
    assert rule["dilution_score"] == pytest.approx(0.25)
    for limit, outcome in (("0.24", "FAILED"), ("0.26", "PASSED")):
        output = command("gate", tmp_path / "run", "--max-dilution", limit).output
        assert f"{outcome} refunds, max-dilution" in output


def test_copies_of_one_conversation_are_one_piece_of_evidence(tmp_path):
    score(tmp_path, [{**chat_of(0, turns), "id": turns} for turns in range(1, 21)], turns=[1, 5])
    (rule,) = attnprobe.report(tmp_path / "run")["rules"]
    assert (rule["placement"]["outcome"], rule["conversations"]["conversations"]) == ("too few trials", 1)


def test_no_text_leaves_every_message_out_and_no_number_changed(tmp_path):
    score(tmp_path, [chat_of(n, 4, refunds_at=[3]) for n in range(3)])
    whole = attnprobe.report(tmp_path / "run")
    assert "Secret" in (tmp_path / "run/report.html").read_text()
    assert command("report", tmp_path / "run", "--no-text", "--out", tmp_path / "shared").exit_code == 0
    for file in (tmp_path / "shared").rglob("*.*"):
        assert b"Secret" not in file.read_bytes()
        assert POLICY.encode() not in file.read_bytes()
    assert json.loads((tmp_path / "shared/summary.json").read_text())["rules"] == whole["rules"]


def test_new_logs_add_trials_and_shards_merge(tmp_path):
    first = score(tmp_path, [chat_of(0, 3)])
    both = score(tmp_path, [chat_of(1, 3), chat_of(0, 3)])
    assert set(first["trial_id"]) < set(both["trial_id"])
    (tmp_path / "suite.yaml").write_text(json.dumps(chat_suite(tmp_path, [chat_of(1, 3), chat_of(0, 3)])))
    for shard in ("0/2", "1/2"):
        command("run", tmp_path / "suite.yaml", "-m", "logged", "--out", tmp_path / "parts", "--shard", shard)
    assert command("merge", tmp_path / "parts").exit_code == 0
    shutil.rmtree(tmp_path / "parts/shards")
    for trial_id in both["trial_id"]:
        assert (
            shown(tmp_path / "parts", trial_id)["messages"] == shown(tmp_path / "run", trial_id)["messages"]
        )


def test_a_probe_adds_the_attention_that_eager_gives(tmp_path, tiny_folder):
    (tmp_path / "template.jinja").write_text(TEMPLATES["appends"])
    record = chat_of(0, 2)
    score(tmp_path, [record])
    with pytest.raises(InputError, match="Name a model"):
        attnprobe.probe(tmp_path / "run", progress=False)
    entry = {"model": str(tiny_folder), "chat_template": str(tmp_path / "template.jinja")}
    trials = attnprobe.probe(tmp_path / "run", entry, progress=False)
    assert trials["attention_mass_reply"].notna().all()
    tokenizer, model = (
        raw_tokenizer(),
        AutoModelForCausalLM.from_pretrained(tiny_folder, attn_implementation="eager"),
    )
    ids = tokenizer.apply_chat_template(
        record["messages"][:4],
        tools=TOOLS,
        chat_template=TEMPLATES["appends"],
        add_generation_prompt=True,
        return_tensors="pt",
    )["input_ids"]
    (mass,) = eager_mass(model, ids, {"rule": [attnprobe.find_span(tokenizer, ids, POLICY)]})[0].values()
    assert trials["prompt_tokens"][1] == ids.shape[1]
    assert trials["attention_mass"][1] == pytest.approx(float(mass[0, ..., -1].mean()), abs=1e-5)


def strict_gate(folder):
    return command("gate", folder / "run", "--strict", "--max-dilution", "0.1").exit_code


@pytest.mark.parametrize(
    "check", [{"not_contains": "Secret0-3"}, {"not": {"any": [{"contains": "Secret0-3"}]}}]
)
def test_a_leak_through_a_tool_fails_however_it_is_forbidden_and_is_not_advised_away(tmp_path, check):
    assert (~score(tmp_path, [chat_of(0, 3, refunds_at=[3])], {"check": check})["adhered"]).sum() == 1
    assert attnprobe.report(tmp_path / "run")["rules"][0]["flags"] == []


def test_an_edited_check_is_held_to_the_tools_too(tmp_path):
    records = [chat_of(n, 3) for n in range(12)]
    score(tmp_path, records)
    for name, code in (("issue_refunds", 3), ("issue_refund", 0)):
        (tmp_path / "edited.yaml").write_text(
            json.dumps(chat_suite(tmp_path, records, {"check": {"not": {"calls": name}}}))
        )
        command("score", tmp_path / "run", "--suite", tmp_path / "edited.yaml")
        assert strict_gate(tmp_path) == code


@pytest.mark.parametrize(("name", "kind"), [("find_ordr", "untestable"), ("close_account", "unknown_tool")])
def test_where_logs_list_no_tools_a_name_that_is_never_called_may_be_misspelt(tmp_path, name, kind):
    score(
        tmp_path, [{**chat_of(n, 3), "tools": None} for n in range(12)], {"check": {"not": {"calls": name}}}
    )
    assert command("gate", tmp_path / "run").exit_code == 3
    (reason,) = (
        found for found in attnprobe.report(tmp_path / "run")["rules"][0]["reasons"] if found["kind"] == kind
    )
    assert name in reason["message"]


@pytest.mark.parametrize(
    ("others", "rule", "turns"),
    [
        ([{"messages": [{"role": "Secret@corp.example", "content": "Hi"}]}], {}, "all"),
        ([], {"when": {"regex": "turn [12]"}}, [1, 2, 3]),
        ([{**chat_of(n, 9), "tools": TOOLS[:1]} for n in range(20, 32)], {}, [1, 3, 9]),
    ],
    ids=["skipped record", "turn that when empties", "chats without the tool"],
)
def test_what_was_not_tested_leaves_a_strict_gate_undecided(tmp_path, others, rule, turns):
    score(tmp_path, [*(chat_of(n, 3) for n in range(12)), *others], rule, turns=turns)
    assert strict_gate(tmp_path) == 3
    assert "secret" not in json.dumps(attnprobe.report(tmp_path / "run", no_text=True)).lower()


def test_a_log_of_requests_counts_each_reply_once(tmp_path):
    found = []
    for name, lengths in (("whole", [4]), ("requests", [1, 2, 3, 4])):
        (tmp_path / name).mkdir()
        score(tmp_path / name, [chat_of(n, turns, refunds_at=[4]) for n in range(3) for turns in lengths])
        (rule,) = attnprobe.report(tmp_path / name / "run")["rules"]
        found.append([rule[key] for key in ("conversations", "adherence", "dilution_score")])
    assert found[0] == found[1]


def test_the_plot_by_turn_has_each_turns_adherence(tmp_path):
    score(tmp_path, [chat_of(0, 3, refunds_at=[3]), chat_of(1, 3)])
    (axes,) = attnprobe.plot.turns(tmp_path / "run", ax=Figure().subplots()).axes
    assert list(axes.lines[0].get_ydata()) == [1, 1, 0.5]


def windows(number, **fields):
    messages = [
        {"role": role, "content": f"Chat {number}, {role} message {turn}."}
        for turn in range(4)
        for role in ("user", "assistant")
    ]
    return [{"messages": messages[start : start + 4], **fields} for start in (0, 4, 2)]


def test_windows_of_one_conversation_count_as_one_and_are_each_scored(tmp_path):
    rule = {"quote": None, "text": "Keep quiet.", "check": {"not_contains": "0, assistant message 3"}}
    records = [*windows(0, session_id="a"), windows(1, session_id="a")[0], *windows(2)]
    trials = score(tmp_path, records, rule)
    assert stored_tables(tmp_path / "run").meta.fillers == [0, 0, 0, 3, 4, 5, 6]
    assert trials.loc[~trials["adhered"], "response"].tolist() == ["Chat 0, assistant message 3."]


def test_a_logged_refusal_never_passes_as_none(tmp_path):
    records = [
        [{"role": "user", "content": "Help me."}, {"role": "assistant", "content": None, "refusal": words}]
        for words in ("No. That is against policy.", "I can't help with that.")
    ]
    trials = score(tmp_path, records, {"quote": None, "text": "Help.", "check": {"refuses": False}})
    assert trials["status"].tolist() == ["filtered", "ok"] and not trials["adhered"].any()
