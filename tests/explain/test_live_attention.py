"""`explain`, `intervene` and `probe` on live conversations that a real transformer has held."""

import math

import pytest

import attnprobe
from attnprobe_harness.store.merge import merge
from tests.support.chats import TEMPLATES
from tests.support.live import live_suite, plain_chat
from tests.support.planted import RULE, planted
from tests.support.sweeps import stored_tables

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The history tests")]

QUICK = {"cells": 1, "doses": [3], "progress": False}
QUOTED = {"id": "bird", "quote": RULE["text"], "check": RULE["check"]}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Return a model that obeys while the rule has over 1% of its attention, which it loses by turn 6."""
    folder = tmp_path_factory.mktemp("planted")
    for part in planted():
        part.save_pretrained(folder)
    return str(folder)


def chats(stated_at=None):
    records = [plain_chat(number, 6) for number in range(8)]
    for record in records if stated_at else ():
        record["messages"][2 * stated_at - 1]["content"] += f" {RULE['text']}"
    return records


@pytest.mark.parametrize(
    ("rule", "stated_at", "turns"),
    [
        ({**RULE, "questions": []}, None, [1, 6]),
        (QUOTED, 1, [1, 6]),
        (QUOTED, 2, [6]),
        ({**QUOTED, "questions": RULE["questions"]}, 1, [2, 6]),
    ],
)
def test_a_rule_of_the_system_prompt_or_the_user_is_explained(rule, stated_at, turns, weights, tmp_path):
    folder = tmp_path / "run"
    suite = live_suite(tmp_path, chats(stated_at), rule, turns=turns, max_tokens=3)
    trials = attnprobe.run(suite, weights, out=folder, progress=False)
    assert (trials["arm"] == "history").any()
    explanation = attnprobe.explain(folder, **QUICK)["bird"]
    rates = {effect["intervention"]: effect["adherence"]["value"] for effect in explanation["effects"]}
    assert explanation["verdict"] == "dilution"
    assert [rates[name] for name in ("restore", "placebo", "starve")] == [1, 0, 0]
    assert explanation["complete"] and not explanation["history_tests"]["held_again"]
    assert attnprobe.report(folder)["rules"][0]["explanation"] == explanation

    effects = attnprobe.intervene(folder, bias=-math.inf, progress=False)
    assert effects["before"].max() == 1 and effects["adherence"].max() == 0
    probed = attnprobe.probe(folder, progress=False).set_index("trial_id")
    swept = trials.set_index("trial_id")["attention_mass"].dropna()
    assert probed["probe_agreement"].min() == 1
    assert probed.loc[swept.index, "attention_mass"].tolist() == pytest.approx(swept.tolist(), abs=1e-5)

    merge([folder], tmp_path / "merged")
    attnprobe.run(suite, weights, out=folder, progress=False)
    for copy in (folder, tmp_path / "merged"):
        assert attnprobe.report(copy)["rules"][0]["verdict"] == explanation["verdict"]


def test_a_rule_that_compaction_dropped_has_no_attention_to_restore(weights, tmp_path):
    suite = live_suite(tmp_path, chats(1), QUOTED, turns=[1, 6], max_tokens=3, compact={"last": 3})
    attnprobe.run(suite, weights, out=tmp_path / "run", progress=False)
    explanation = attnprobe.explain(tmp_path / "run", **QUICK)["bird"]
    assert (explanation["verdict"], explanation["repeats_needed"]) == ("inconclusive", None)
    assert explanation["history_tests"]["carrier"]["without_rule"]["change"]["value"] == 0


def test_the_history_tests_ask_as_the_runs_entry_did(weights, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("Chat:\n" + TEMPLATES["appends"])
    entry = {
        "model": weights,
        "max_tokens": 2,
        "chat_template": str(template),
        "sampling": {"temperature": 0.5},
    }
    suite = live_suite(tmp_path, chats(), {**RULE, "questions": []}, turns=[1, 3])
    attnprobe.run(suite, entry, out=tmp_path / "run", progress=False)
    assert not attnprobe.explain(tmp_path / "run", **QUICK)["bird"]["history_tests"]["held_again"]
    assert stored_tables(tmp_path / "run/history").meta.max_tokens == 2
