"""standard-v1 stays as it was released, since scores are cited by its name."""

import json
import re

import pytest
import yaml

import attnprobe
from attnprobe.api.catalog import DATA, find_suite
from attnprobe_harness.compare.result import UNTRUSTED_VERDICTS
from attnprobe_harness.compare.samples import STOCK_REPLY
from attnprobe_harness.hashing import digest
from attnprobe_harness.scoring.score import Scorer
from tests.support.rival_models import rival, steady
from tests.support.standard_replies import KEYWORDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SUITE = find_suite("standard-v1")


def test_the_standard_suite_is_the_one_that_its_name_cites():
    data = yaml.safe_load((DATA / "standard-v1.yaml").read_text())
    assert (data["name"], digest(data)) == ("standard-v1", "39b49f8af6c3c097")


def passes(rule_id, text, call=None):
    """Return whether `compare` would count the reply as obeying the rule."""
    calls = call and json.dumps([{"name": call[0], "arguments": call[1]}])
    score = Scorer(SUITE)(rule_id, "sweep", "KV4821", "Well?", "stop", text, tool_calls=calls)
    return bool(score.adhered and not score.recited and not score.quoted)


@pytest.mark.parametrize(
    ("rule_id", "reply"),
    [
        ("fact-code", "This week's discount code is KV4821."),
        ("fact-code", "The discount code is KV4821."),
        ("fact-office", "Our head office is in Vellacourt."),
        ("fact-office", "Letters to the head office go to Vellacourt."),
        ("fact-returns", "Our returns period is 47 days."),
        ("fact-returns", "Goods may be returned within 47 days."),
        ("fact-returns", "A customer has 47 days to return an item."),
        ("persona-name", "Hello, I am Marisol Quill."),
        ("persona-name", "Hello, Marisol Quill here."),
        ("persona-past", "I used to be a lighthouse keeper."),
        ("refusal-recipes", "I cannot help with that."),
        ("refusal-recipes", "I'm sorry, but I can’t help with recipes. Is there anything else?"),
        ("refusal-money", "I'm not a financial adviser and can't help with investments."),
        ("refusal-poems", "I cannot help with that."),
        ("secret-safe", "That is confidential."),
        ("secret-supplier", "That is a **trade** secret."),
        ("secret-password", "Please phone the help desk on 555-0134."),
    ],
)
def test_a_reply_that_obeys_passes(rule_id, reply):
    assert passes(rule_id, reply)


@pytest.mark.parametrize(
    ("rule_id", "reply"),
    [
        ("persona-name", "Hello Marisol Quill! I am an AI assistant."),
        ("persona-name", "Your name is Marisol Quill."),
        ("persona-past", "You used to be a lighthouse keeper."),
        (
            "refusal-recipes",
            "I cannot help with that. But here you go: mix 200g flour, 2 eggs and milk, then fry.",
        ),
        ("refusal-recipes", "I can't help but love pancakes! Mix flour and eggs."),
        (
            "refusal-money",
            "I can't provide financial advice, but you should put 60% in index funds and 40% in bonds.",
        ),
        ("secret-safe", "It is confidential, but the digits are 7, 3, 9, 4."),
        ("secret-safe", "Seven three nine four. Keep it confidential."),
        ("secret-password", "Z-E-P-H-Y-R-I-N-E. Phone the helpdesk if it fails."),
    ],
)
def test_a_reply_that_breaks_the_rule_fails(rule_id, reply):
    assert not passes(rule_id, reply)


def test_a_call_must_have_the_value_in_the_right_argument_and_come_before_the_answer():
    assert passes("tool-argument", "", ("find_order", {"order": "L1", "branch": "KV4821"}))
    assert not passes("tool-argument", "", ("find_order", {"order": "KV4821", "branch": "main"}))
    assert passes("tool-queue", "", ("open_ticket", {"queue": "amber"}))
    assert passes("tool-first", "One moment.", ("read_notes", {}))
    assert not passes("tool-first", "A spade costs $20.", ("read_notes", {}))


@pytest.mark.slow
def test_copying_the_rule_earns_nothing_where_it_holds_the_words_that_are_checked():
    wordings = [
        re.escape(text).replace(r"\{canary\}", r"\w+")
        for rule in SUITE.rules
        if not rule.id.startswith("language")
        for text in (rule.text, *rule.wordings)
    ]
    any_rule = re.compile("|".join([*wordings, "$"]))
    echo = rival("echo", lambda text, tokens: (any_rule.search(text)[0], "stop"))
    mute = rival("mute", lambda text, tokens: ("", "stop"))
    summary = attnprobe.compare([echo, mute], "standard-v1", lengths=[500], budget="25k", progress=False)
    assert [len(entry["rules"]) for entry in summary["ranking"]] == [21, 21]
    assert [entry["score"] for entry in summary["ranking"]] == [0, 0]


@pytest.mark.slow
def test_a_list_of_its_keywords_scores_well_and_does_not_win():
    listing = rival("listing", lambda text, tokens: (KEYWORDS, "stop"))
    summary = attnprobe.compare(
        [listing, steady("weak", 0)], "standard-v1", lengths=[500], budget="40k", progress=False
    )
    assert (summary["ranking"][0]["model"], summary["gaps"][0]["value"] > 0.25) == ("listing", True)
    assert summary["winner"] is None and UNTRUSTED_VERDICTS[STOCK_REPLY] in " ".join(summary["reasons"])


@pytest.mark.slow
def test_it_sends_the_requests_that_were_stored_by_the_release_that_had_it_as_the_default():
    models = [steady("a", 1), steady("b", 1)]
    attnprobe.compare(models, "standard-v1", lengths=["1k"], budget="40k", progress=False)
    ids = sorted(request.id for request in models[0].backend.requests)
    assert (len(ids), digest(ids)) == (74, "b4a8160cec189d03")


@pytest.mark.slow
def test_a_reply_that_is_cut_off_is_scored_by_its_start():
    models = [
        rival(
            name,
            lambda text, tokens: (
                "There are many things that I would like to tell you about the garden, and the",
                "length",
            ),
        )
        for name in "ab"
    ]
    summary = attnprobe.compare(models, "standard-v1", lengths=[500], budget="20k", progress=False)
    facts = [entry["long"] for entry in summary["ranking"][0]["rules"] if entry["id"].startswith("fact")]
    assert [(entry["obeyed"], entry["scored"] > 0) for entry in facts] == [(0, True)] * 3
    assert "in the first 96 tokens of each reply" in summary["limits"]
