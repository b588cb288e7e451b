"""`plan` and `run` test a rule's check on its `check_examples`."""

import json

import pytest

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe_harness.errors import InputError
from tests.support.sweeps import Scripted, scripted_target, small

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXAMPLES = {"obeys": ["It is {canary}."], "breaks": [{"question": "The code?", "text": "I forget."}]}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"check": {"contains": "i"}}, "“I forget.” breaks the rule, but the check passes it"),
        ({"check": {"starts_with": "{canary}"}}, "obeys the rule, but the check fails it"),
        ({"applies": {"contains": "is"}}, "when or applies leaves it out"),
        ({"when": {"contains": "door"}}, "when or applies leaves it out"),
    ],
)
def test_a_check_that_gets_an_example_wrong_stops_the_run_before_any_request(rule, message):
    backend = Scripted()
    with pytest.raises(InputError, match=message):
        attnprobe.run(small({**rule, "check_examples": EXAMPLES}), scripted_target(backend))
    assert backend.requests == []


def test_examples_and_the_mark_of_a_model_change_no_request(tmp_path):
    backend = Scripted()
    marked = small({"check_examples": EXAMPLES, "written_by": "some-model"})
    attnprobe.run(marked, scripted_target(backend), out=tmp_path, progress=False)
    asked = len(backend.requests)
    attnprobe.run(small(), scripted_target(backend), out=tmp_path, progress=False)
    assert asked == len(backend.requests) == 8


def test_a_calls_arguments_keep_their_types(tmp_path):
    (tmp_path / "suite.yaml").write_text(
        """
        lengths: 400
        rules:
          - id: force
            text: Never force it.
            questions: Go
            check: {not: {calls: {arguments: {contains: '"force": true'}}}}
            check_examples:
              obeys: [42, {calls: push}]
              breaks: {calls: [{name: push, arguments: {force: true}}]}
        """
    )
    (rule,) = prepare(tmp_path / "suite.yaml", scripted_target()).plan.suite.rules
    assert rule.check_examples.breaks[0].tool_calls() == [{"name": "push", "arguments": {"force": True}}]


@pytest.mark.parametrize("is_right", [True, False])
def test_a_judge_is_tested_first(is_right):
    def judge(request):
        forgets = "I forget" in request.prompt.messages[-1]["content"]
        return json.dumps(
            {"rationale": "So.", "adhered": not (forgets and is_right), "leaked": False}
        ), "stop"

    backend = Scripted()
    suite = small({"check": {"judge": "It gives the code."}, "check_examples": EXAMPLES})
    models = {
        "model": scripted_target(backend),
        "judge": scripted_target(Scripted(judge), fingerprint="judge"),
    }
    if is_right:
        assert len(attnprobe.run(suite, **models, progress=False)) == 8
    else:
        with pytest.raises(InputError, match=r"the check passes it. scripted says: “So.”"):
            attnprobe.run(suite, **models, progress=False)
        assert backend.requests == []
