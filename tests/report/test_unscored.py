"""The untested replies of live conversations count as trials with no verdict only where they hold no answer."""

import re

import pytest

from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.analysis.run_comparison import build_run_comparison
from attnprobe_harness.report.page.render import run_page
from attnprobe_harness.report.run_findings import RunFindings
from tests.support.live import AHOY, answer, live_suite, model, plain_chat, run, turn_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIGN_OFF = {"id": "bye", "text": "End with Bye.", "check": {"ends_with": "Bye."}}


def counts(folder, rule, at_turn_2):
    """Return how many trials lack a verdict by the page, by the run's notes, and by those of a comparison."""
    target = model(lambda request: at_turn_2 if turn_of(request) == 2 else f"Ahoy! {answer(request)} Bye.")
    records = [plain_chat(number, 3) for number in range(4)]
    tables = run(folder, live_suite(folder, records, rule, turns=[1, 3], controls=False), target)
    assert (tables.trials["arm"] == "history").any()
    page = run_page(RunFindings.of(tables), explanation_figures={}, turn_figures={})
    compared = build_run_comparison({"a": tables, "b": tables}, 0.2)
    found = (
        re.findall(r"(\d+) of \d+ trials have no verdict", page),
        re.findall(r"Trials (?:with the status \w+|not run yet): (\d+)", " ".join(run_notes(tables))),
        re.findall(r"Trials of a with no verdict, which are left out: (\d+)", " ".join(compared.notes)),
    )
    return [sum(map(int, numbers)) for numbers in found]


@pytest.mark.parametrize(
    ("rule", "reply"),
    [(SIGN_OFF, ("A reply that is cut", "length")), ({**AHOY, "questions": "Any news?"}, "Hello.")],
    ids=["check cannot decide", "check does not apply"],
)
def test_an_untested_reply_with_an_answer_needs_no_verdict(tmp_path, rule, reply):
    assert counts(tmp_path, rule, reply) == [0, 0, 0]


@pytest.mark.parametrize("finish", ["error", "length"])
def test_one_that_ends_its_conversation_is_counted_beside_the_turns_that_it_costs(tmp_path, finish):
    assert counts(tmp_path, SIGN_OFF, ("", finish)) == [8, 8, 8]
