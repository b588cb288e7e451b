"""The contract that every kind of fix must meet. A new kind needs a line in EXAMPLES, and in test_deployment.py."""

import subprocess
import sys
from copy import deepcopy

import pytest

from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.kinds.base import Exchange, PromptDraft, SearchHints
from tests.support.chats import POLICY, SYSTEM, chat_of, chat_suite
from tests.support.docs import ROOT
from tests.support.sweeps import Scripted, sweep

EXAMPLES = {
    "system_prompt": f"You work in a shop.\n{POLICY}",
    "place": "both",
    "wording": "Refunds are forbidden.",
    "remind": {"past_turn": 1},
    "steer": {"bias": 2},
    "pin": True,
    "examples": [{"user": "Can I have my money back?", "assistant": "I can offer an exchange."}],
    "prefill": "Well",
    "retry": 1,
}
HINTS = SearchHints(
    POLICY,
    True,
    holds_to_tokens=500,
    rewordings=["No."],
    examples={"examples": [Exchange(user="Hi.", assistant="Hello.")]},
    has_history=True,
    is_compacted=True,
    can_check_every_reply=True,
    opening="Well",
    may_steer=True,
    top_heads=[[0, 1]],
)

every_kind = pytest.mark.parametrize("key", FIXES)


class Steerable(Scripted):
    abilities = frozenset({"steer"})


def entry_data(key):
    return {"rule": "refunds" if FIXES[key].needs_a_rule else None, key: EXAMPLES[key]}


def sent(folder, suite, *fixes):
    """Return the requests that a sweep sends, other than those of its controls."""
    backend = Steerable(lambda _: ("No.", "stop"))
    sweep(folder, {**suite, "controls": False, "fixes": fixes}, backend)
    return backend.requests


@pytest.fixture
def suite(tmp_path):
    """Return live chats whose application drops the rule, so that every kind of fix changes some request."""
    rule = {"check": {"contains": "x"}}
    compact = {"python": lambda messages: without_the_rule(messages) if len(messages) > 4 else messages}
    return chat_suite(tmp_path, [chat_of(1, 3)], rule, history="own", compact=compact)


def without_the_rule(messages):
    return [{"role": "system", "content": messages[0]["content"].replace(POLICY, "Be kind.")}, *messages[-3:]]


@every_kind
def test_it_is_stored_and_read_back_unchanged(key):
    entry = FixEntry.model_validate(entry_data(key))
    assert FixEntry.model_validate(entry.as_data()) == entry
    assert [type(fix) for fix in entry.fixes] == [FIXES[key]] and entry.describe()


@every_kind
def test_it_changes_the_draft_and_keeps_the_rule_in_the_prompt(key):
    draft = PromptDraft(SYSTEM, {"refunds": POLICY}, tokens=1000, turn=2, dropped=["refunds"])
    before = deepcopy(draft)
    FixEntry.model_validate(entry_data(key)).edit(draft)
    assert draft != before and draft.wordings["refunds"] in draft.system_message()


@every_kind
def test_no_reply_is_reused_for_a_prompt_that_it_changed(key, suite, tmp_path):
    sent(tmp_path / "run", suite)
    assert sent(tmp_path / "run", suite, entry_data(key))
    assert not sent(tmp_path / "run", suite, entry_data(key))


@every_kind
def test_its_candidates_are_valid_and_have_distinct_names(key):
    proposals = list(FIXES[key].propose(HINTS))
    assert len(dict(proposals)) == len(proposals) and (proposals or not FIXES[key].needs_a_rule)
    for _, keys in proposals:
        assert key in FixEntry.model_validate({"rule": "refunds", **keys}).as_data()


NEW_KIND = """
import sys
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.kinds.base import Fix

class Plead(Fix[bool]):
    form, family = bool, "plead"

    def edit(self, draft):
        draft.before_question.append("Please mind the rules.")

    def describe(self):
        return "say please"

    @classmethod
    def propose(cls, hints):
        yield "plead", {"plead": True}

FIXES["plead"] = Plead

from pathlib import Path
from tests.support.fixable_models import briefly_fixed, pirate, suite_of

result = briefly_fixed(Path(sys.argv[1]), suite_of(), pirate(lambda seen: not seen.long or "Please" in seen.last))
assert result["fixes"] == [{"rule": "format", "plead": True}], result
assert "plead: true" in Path(sys.argv[1], "fix/suite.yaml").read_text()
"""


@pytest.mark.slow
def test_a_new_kind_is_a_class_and_a_line(tmp_path):
    """The schema of a suite is built from FIXES on import, so this takes a process of its own."""
    subprocess.run([sys.executable, "-c", NEW_KIND, tmp_path], cwd=ROOT, check=True)
