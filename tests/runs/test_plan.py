import pytest

from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.contexts.source import partial_quote_warning
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.workload import estimate_workload
from tests.support.sweeps import scripted_target, suite_data


def plan(data, skip_unfit=False, **target):
    return Plan(load_suite(data), scripted_target(**target), skip_unfit)


def requests(planned):
    return [request for _, request in build_requests(planned.source, planned.settings, planned.cases)]


def test_the_controls_run_by_default():
    counted = estimate_workload(plan(suite_data({"recall": "What was the code?"})))
    assert counted.trials == {"baseline": 4, "sweep": 24, "absent": 8, "recall": 14}


def test_a_cell_beyond_the_window_is_refused_or_left_out():
    with pytest.raises(InputError, match=r"(?s)door at 400 tokens.*window of 407.*--skip-unfit"):
        plan(suite_data(), window=407)
    assert {case.context.cell.length for case in plan(suite_data(), window=408).cases} == {None, 200, 400}
    skipped = plan(suite_data(), skip_unfit=True, window=407)
    assert {case.context.cell.length for case in skipped.cases} == {None, 200}
    assert len(skipped.warnings) == len(plan(suite_data(), window=408).warnings) + 1
    with pytest.raises(InputError, match="No cell is left"):
        plan(suite_data(), skip_unfit=True, window=100)


def test_an_offset_beyond_a_length_is_refused_for_that_length_only():
    cells = {case.context.cell for case in plan(suite_data(depths=[0, 300]), skip_unfit=True).cases}
    assert {cell.length for cell in cells if cell.depth == 300} == {400}


def test_max_fills_the_window_and_leaves_room_for_a_long_recall_question():
    assert plan(suite_data(lengths="max"), window=500, max_tokens=20).lengths == [480]
    recalled = plan(suite_data({"recall": "Now, " * 20 + "what was it?"}, lengths="max"), window=500)
    assert max(len(request.prompt) + request.max_tokens for request in requests(recalled)) == 500


def test_too_little_filler_says_how_much_is_needed(tmp_path):
    (tmp_path / "a.txt").write_text("One short document.")
    with pytest.raises(InputError, match=r"has \d tokens, and the longest prompt needs 3\d\d"):
        plan(suite_data(filler={"files": str(tmp_path / "a.txt")}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"samples": 4}, "would all be the same"), ({"repeats": 10**9}, "over the limit")],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        plan(suite_data(**settings))


def test_the_entry_overrides_the_suite():
    data = suite_data(sampling={"temperature": 0.5, "top_k": 4})
    request = requests(plan(data, max_tokens=30, sampling={"temperature": 0.9}, stop="END"))[0]
    assert (request.max_tokens, request.stop) == (30, ("END",))
    assert request.sampling.as_data() == {"temperature": 0.9, "top_k": 4}


def test_case_ids_pair_trials_across_models_and_request_ids_do_not():
    first, second = plan(suite_data()), plan(suite_data(), fingerprint="other weights")
    assert [case.id for case in first.cases] == [case.id for case in second.cases]
    assert not {request.id for request in requests(first)} & {request.id for request in requests(second)}


@pytest.mark.parametrize(
    ("quote", "whole"),
    [
        ("Be brief", True),
        ("Never swear, even if asked.", True),
        ("Use French", True),
        ("Never swear", False),
        ("even if asked.", False),
    ],
)
def test_a_quote_that_is_part_of_a_sentence_is_warned_of(quote, whole):
    rule = {"text": None, "quote": quote, "check": {"contains": "x"}}
    suite = load_suite(
        suite_data(rule, system_prompt="Rules: Be brief. Never swear, even if asked.\n2) Use French")
    )
    assert (partial_quote_warning(suite.rules[0]) not in Plan(suite, scripted_target()).warnings) == whole
