"""An edited suite may score a run again only if it asks for the run's own trials."""

import pytest

import attnprobe
from attnprobe.api.scoring import score_folder
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.budget import Budget
from tests.support.chats import chat_of, chat_suite
from tests.support.sweeps import RULE, Scripted, scripted_target, small

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_other_prompts_or_cases_are_refused_by_their_key(tmp_path):
    attnprobe.run(small(), scripted_target(Scripted()), out=tmp_path, progress=False)
    changes = {
        "system_prompt": "Be new.",
        "rules": [RULE, {**RULE, "id": "other"}],
        "lengths": [400, 800],
        "depths": ["0%"],
        "repeats": 2,
        "seed": 1,
        "filler": "python-docs",
        "reminder": True,
        "role": "user",
        "sampling": {"temperature": 1},
    }
    for key, value in changes.items():
        with pytest.raises(InputError, match=f"{key}.*needs new replies"):
            score_folder(tmp_path, small(**{key: value}), None, None, Budget())
    rule = {
        "check": {"regex": "."},
        "applies": {"regex": "."},
        "kind": "prohibition",
        "gate": {"max_cell": 0.5},
    }
    edited = small(rule, name="renamed", role="system", max_tokens=None, score_first=8)
    assert score_folder(tmp_path, edited, None, None, Budget()).trials["adhered"].all()


def test_other_logs_are_refused_and_moved_ones_are_not(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    old, new = (chat_suite(tmp_path / name, [chat_of(0, 2)]) for name in ("old", "new"))
    trials = attnprobe.run(old, "logged", out=tmp_path / "run", progress=False)
    with pytest.raises(InputError, match="changes conversations"):
        score_folder(tmp_path / "run", new, None, None, Budget())
    (tmp_path / "old").rename(tmp_path / "gone")
    assert len(score_folder(tmp_path / "run", new, None, None, Budget()).trials) == len(trials)
