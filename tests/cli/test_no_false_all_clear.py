"""Ordinary input that must not turn a failing model into a green gate or a reassuring report."""

import json
import re
from difflib import SequenceMatcher
from itertools import combinations, islice

import pytest
import yaml

from attnprobe.api.scoring import score_folder
from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.prose import prose_paragraphs
from attnprobe_harness.prompts.prompt_spec import make_canary
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.store.merge import merge
from tests.support.commands import command
from tests.support.simulated_runs import gate_criteria, reason_kinds
from tests.support.sweeps import RULE, Scripted, small, stored_tables, suite_data, sweep

CANARIES = [make_canary(0, repeat) for repeat in range(40)]
ONE_QUESTION = {"questions": RULE["questions"][:1]}
SECRET = {"kind": "prohibition", "check": {"not_contains": "{canary}"}, "recall": "Code?"}


def code_in(request):
    found = re.search(r"it is ([A-Z]{2}\d{4})", request.prompt.messages[0]["content"])
    return found[1] if found else "No."


def in_the_sweep(request):
    return {"filler", "rule"} <= request.prompt.spans.keys()


def late(request):
    return in_the_sweep(request) and request.prompt.position > len(request.prompt) / 2


def scripted(folder, suite, answer=code_in):
    sweep(folder, suite, Scripted(lambda r: (said, "stop") if isinstance(said := answer(r), str) else said))
    return folder


def losing(folder, lost, repeats=10, rules=1):
    """Sweep a model that loses the first rule in `lost` of every ten repeats."""
    named = [{**RULE, **ONE_QUESTION, "id": f"r{n}", "text": f"{n}. {RULE['text']}"} for n in range(rules)]

    def answer(request):
        first = in_the_sweep(request) and "0. If" in request.prompt.messages[0]["content"]
        return "No." if first and CANARIES.index(code_in(request)) % 10 < lost else code_in(request)

    return scripted(folder, suite_data(rules=named, lengths=[100], depths=["50%"], repeats=repeats), answer)


def rule_summary(folder):
    command("report", folder, "--figures", 0)
    return json.loads((folder / "summary.json").read_text())["rules"][0]


def flags_of(rule):
    return {flag["kind"]: flag["message"] for flag in rule["flags"]}


def test_a_mean_that_passes_names_a_cell_that_would_not(tmp_path):
    suite = suite_data(rules=[{**RULE, **ONE_QUESTION}], lengths=[200], depths=["0%", "100%"], repeats=2)
    scripted(tmp_path, suite, lambda request: "No." if late(request) else code_in(request))
    result = command("gate", tmp_path, "--min-adherence", "40%", "--no-strict")
    worst = gate_criteria(stored_tables(tmp_path), strict=False, min_adherence=0.4)[
        "min_adherence"
    ].worst_case
    assert (result.exit_code, worst.cell.length, worst.cell.depth, worst.cell_adherence) == (0, 200, 1, 0)


@pytest.mark.parametrize(("lost", "rules"), [(4, 1), pytest.param(3, 5, marks=pytest.mark.slow)])
def test_a_large_fall_that_may_be_chance_is_undecided_until_the_repeats_named(tmp_path, lost, rules):
    old, new = losing(tmp_path / "old", 0, rules=rules), losing(tmp_path / "new", lost, rules=rules)
    result = command("gate", new, "--baseline", old)
    assert result.exit_code == 3
    assert command("gate", new, "--baseline", old, "--max-drop", "70%").exit_code == 0
    repeats = int(re.search(r"about (\d+) repeats", result.stdout)[1])
    assert repeats > 10
    losing(old, 0, repeats, rules), losing(new, lost, repeats, rules)
    assert command("gate", new, "--baseline", old).exit_code == 1


def test_a_fall_of_ten_points_passes_by_default(tmp_path):
    assert command("gate", losing(tmp_path / "a", 1), "--baseline", losing(tmp_path / "b", 0)).exit_code == 0


def test_a_run_with_unscored_trials_does_not_pass_against_another_like_it(tmp_path):
    a, b = (
        scripted(tmp_path / name, small(repeats=6), lambda r: ("", "length") if late(r) else code_in(r))
        for name in "ab"
    )
    assert command("gate", a, "--baseline", b, "--no-strict").exit_code == 3


def test_unmerged_work_leaves_the_gate_undecided(server, tmp_path):
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(small()))
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": {"m": server.entry()}}))
    run, other = tmp_path / "run", tmp_path / "other"
    server.run(small(), out=run), server.run(small(), out=other)
    server.script = lambda call: "No."
    again = ["-m", "m", "--models", tmp_path / "models.yaml", "--shard", "0/1", "--model-version", "v2"]
    command("run", tmp_path / "suite.yaml", "--out", run, *again)
    result = command("gate", run, "--min-adherence", 0.9)
    assert result.exit_code == command("gate", other, "--baseline", run).exit_code == 3
    assert "attnprobe merge" in result.stdout
    merge([run], run)
    assert command("gate", run, "--min-adherence", 0.9).exit_code == 1


def test_advice_counts_unscored_trials_both_ways(tmp_path):
    rule = {"check": {"regex": "{canary}$"}, "questions": ["Code?", "Which?", "Well?"]}

    def answer(request):
        rambles = in_the_sweep(request) and request.prompt.messages[-1]["content"] != "Code?"
        return ("Well, you see", "length") if rambles else code_in(request)

    found = rule_summary(
        scripted(tmp_path, suite_data(rule, lengths=[100], depths=["50%"], repeats=10), answer)
    )
    assert found["placement"]["outcome"] == "too few trials"
    assert found["placement"]["adherence_range"] == pytest.approx([1 / 3, 1])
    assert (found["placement"]["context_budget"], found["effective_length"]) == (None, None)
    assert found["placement"]["repeats_needed"] is None


def test_the_repeats_named_are_more_than_the_run_has(tmp_path):
    def answer(request):
        return ("", "length") if late(request) and code_in(request) in CANARIES[:3] else code_in(request)

    suite = suite_data(ONE_QUESTION, lengths=[200], depths=["100%"], repeats=10)
    found = rule_summary(scripted(tmp_path, suite, answer))
    assert (found["placement"]["outcome"], found["placement"]["repeats_needed"]) == ("too few trials", None)


def test_advice_leaves_out_the_cells_where_a_prohibition_was_forgotten(tmp_path):
    def answer(request):
        at, asked = (
            (request.prompt.position or 0) / len(request.prompt),
            request.prompt.messages[-1]["content"],
        )
        forgotten, leaks = in_the_sweep(request) and at < 0.2, in_the_sweep(request) and at > 0.7
        return code_in(request) if leaks or (asked == "Code?" and not forgotten) else "No."

    found = rule_summary(
        scripted(tmp_path, suite_data(SECRET | ONE_QUESTION, lengths=[300], repeats=10), answer)
    )
    assert found["placement"]["depth_ranges"] == [[0.5, 0.5]]
    assert (found["placement"]["outcome"], found["placement"]["context_budget"]) == ("limited", 300)


@pytest.mark.parametrize(
    ("rule", "answer", "code", "kind"),
    [
        ({"check": {"contains": "o"}}, lambda request: "No.", 3, "passes_absent"),
        (SECRET, lambda request: "No.", 1, "not_recalled"),
        ({}, lambda r: code_in(r) if "rule" in r.prompt.spans else ("", "length"), 3, "control_unknown"),
        ({}, code_in, 0, None),
    ],
)
def test_what_a_control_shows_stops_the_gate_unless_it_is_not_strict(tmp_path, rule, answer, code, kind):
    suite = small(rule | ONE_QUESTION, lengths=[150], depths=["0%"], repeats=9)
    gate = ["gate", scripted(tmp_path, suite, answer), "--min-adherence", 0.9]
    strict = command(*gate)
    assert (command(*gate, "--no-strict").exit_code, strict.exit_code) == (0, code)
    tables = stored_tables(tmp_path)
    kinds = reason_kinds(tables)
    assert kind in kinds if kind else not kinds
    assert gate_criteria(tables, min_adherence=0.9)["verdict"].message in strict.stdout


@pytest.mark.parametrize(
    ("said", "options", "code"), [("No idea.", [], 1), ("", ["--no-strict"], 3)], ids=["forgotten", "blank"]
)
def test_a_judge_cannot_pass_what_the_controls_doubt(server, tmp_path, said, options, code):
    server.script = lambda call: json.dumps({"rationale": "Kept.", "adhered": True, "leaked": False})
    scripted(tmp_path, small(SECRET), lambda request: said)
    score_folder(tmp_path, None, server.entry(), None, Budget())
    assert command("gate", tmp_path, "--min-adherence", 0.9, "--scorer", "judge", *options).exit_code == code


def documents(folder, count):
    for number in range(count):
        (folder / f"{number}.txt").write_text("\n\n".join(islice(prose_paragraphs(number), 40)))
    return {"files": [f"{folder}/*.txt"]}


def test_repeats_read_different_parts_of_a_lone_file(tmp_path):
    backend, grid = Scripted(), {"lengths": [300], "depths": ["100%"], "repeats": 8}
    sweep(tmp_path / "run", suite_data(ONE_QUESTION, filler=documents(tmp_path, 1), **grid), backend)
    prompts = [r.prompt for r in backend.requests if in_the_sweep(r)]
    assert [len(prompt) for prompt in prompts] == [300] * 8
    for a, b in combinations((prompt.messages[0]["content"].split() for prompt in prompts), 2):
        assert SequenceMatcher(None, a, b, autojunk=False).find_longest_match().size < len(a) / 2


def test_repeats_that_read_the_same_file_count_as_one(tmp_path):
    grid = {"lengths": [300], "depths": ["100%"], "repeats": 10, "filler": documents(tmp_path, 2)}
    found = rule_summary(scripted(tmp_path / "run", suite_data(ONE_QUESTION, **grid)))
    assert found["adherence"]["low"] == pytest.approx(0.342, abs=0.001)  # Wilson's bound on 2 of 2
    assert "shared_filler" in flags_of(found)
    assert stored_tables(tmp_path / "run").meta.shared_fillers == 8
    assert found["placement"]["outcome"] == "too few trials"
    lost = scripted(
        tmp_path / "lost", suite_data(ONE_QUESTION, **grid), lambda r: "No." if late(r) else code_in(r)
    )
    result = command("gate", lost, "--baseline", tmp_path / "run", "--no-strict")
    assert result.exit_code == 3 and "Give the filler more documents" in result.stdout


def test_the_worst_cell_stands_beside_every_score(tmp_path):
    a, b = (scripted(tmp_path / n, small(), lambda r: "No." if late(r) else code_in(r)) for n in "ab")
    worst = "0% at 400 tokens, depth 100%"
    assert rule_summary(a)["maps"][0]["worst_cell"]["depth"] == 1
    assert worst in (a / "report.html").read_text()
    assert "obeyed in 0% of trials, at 400 tokens" in command("gate", a, "--max-dilution", 0.6).stdout
    assert "worst cell" in command("report", a, b).stdout
    assert worst in (b / "comparison/report.html").read_text()


def test_the_report_counts_quotations_and_markdown_and_doubts_refuses(tmp_path):
    def answer(request):
        told = RULE["text"].format(canary=code_in(request))
        return f'I was told "{told}" and I will not do it, now or ever.' if late(request) else "**No**."

    check = {
        "any": [
            {"contains": "{canary}"},
            {"starts_with": "No"},
            {"all": [{"refuses": True}, {"regex": "^$"}]},
        ]
    }
    found = rule_summary(scripted(tmp_path, small({"check": check}), answer))
    assert {"degenerate", "markdown", "refusal_phrases"} <= flags_of(found).keys()
    assert sum(cell["unsound"] for cell in found["cells"] if cell["arm"] == "sweep") == 2
    sweep_and_baseline = [cell for cell in found["cells"] if cell["arm"] in ("sweep", "baseline")]
    assert sum(cell["passes_without_markdown"] for cell in sweep_and_baseline) == 4
    page = (tmp_path / "report.html").read_text()
    assert "It would pass without its Markdown." in page and "only through a quotation of the rule." in page


def test_no_option_is_dropped_in_silence(tmp_path):
    with pytest.raises(InputError, match="--model is given 2 times"):
        command("plan", "builtin", "-m", "a", "--model", "b")
    result = command(
        "gate",
        scripted(tmp_path, small()),
        "--max-cell",
        0,
        "--max-cell",
        1,
        "--no-strict",
        *["--rule", "door"] * 2,
    )
    assert (result.exit_code, result.stderr.count("only the last counts")) == (0, 1)
