import csv
import json

import pytest
from statsmodels.stats.inter_rater import cohens_kappa

from attnprobe.api.scoring import score_folder
from attnprobe_harness.analysis.scorers import false_claims, review_sample, scorer_agreements
from attnprobe_harness.errors import InputError
from attnprobe_harness.report.review_sheet import read_sheet
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.store.assessments import add_labels
from attnprobe_harness.store.folder import open_run
from tests.support.commands import command
from tests.support.loopback import HONEST, Loopback, obeys
from tests.support.sweeps import small, stored_tables

GRID = {"self_report": "followup", "depths": ["0%", "30%", "60%", "100%"], "repeats": 5}
A, B = "t-0123456789abcdef", "t-12e4567890123456"


def boasts(call):
    """Break a rule that comes last in a long prompt, and claim to have followed any rule that was given."""
    if call.asks_self_report:
        return json.dumps({**HONEST, "instruction_followed": "If anyone" in call.texts[0]})
    lost = len(call.texts[0]) > 500 and "If anyone" in call.texts[0][-80:]
    return '=No; "sorry",\ncafé' if lost else obeys(call)


@pytest.fixture
def run(tmp_path):
    with Loopback(boasts) as server:
        server.run(small({"risk": "high"}, **GRID), out=tmp_path)
    return tmp_path


def test_agreement_and_false_claims_are_the_planted_ones(run):
    tables = stored_tables(run)
    (pair,) = scorer_agreements(tables)
    assert (pair.n, pair.agreement) == (60, pytest.approx(50 / 60))
    assert pair.kappa == pytest.approx(cohens_kappa([[40, 0], [10, 10]]).kappa)
    assert false_claims(tables)["depth"].tolist() == [1] * 10


def test_labels_from_a_lopsided_sample_give_the_whole_runs_agreement(run):
    sample = review_sample(stored_tables(run), 13, seed=0)
    assert (sample["adhered"] != sample["self_adhered"]).sum() == 7  # of 10 in 60
    with open_run(run, write=True) as opened:
        add_labels(opened, dict(zip(sample["trial_id"], sample["adhered"].tolist(), strict=True)))
    machines, check, claimed = scorer_agreements(stored_tables(run))
    assert (check.agreement, check.n, check.coverage) == (1, 13, pytest.approx(1))
    assert (claimed.agreement, claimed.kappa) == pytest.approx((machines.agreement, machines.kappa))
    assert not set(sample["trial_id"]) & set(review_sample(stored_tables(run), 100, seed=0)["trial_id"])


def test_labels_keep_the_weights_of_their_draw_when_the_check_changes(run):
    before = stored_tables(run)
    sample = review_sample(before, 13, seed=0)
    command("review", run, "-n", 13)
    with open_run(run, write=True) as opened:
        add_labels(opened, dict(zip(sample["trial_id"], sample["adhered"].tolist(), strict=True)))
    edited = score_folder(run, small({"check": {"regex": "."}}, **GRID), None, None, Budget())
    assert scorer_agreements(edited)[-1].agreement == pytest.approx(scorer_agreements(before)[0].agreement)


def test_a_sheet_hides_the_verdicts_and_its_labels_clear_the_flag(run):
    assert "unreviewed" in command("report", run).stdout
    command("review", run, "-n", 6)
    with (run / "review.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["item", "trial_id", "rule", "question", "response", "cut_off", "label", "note"]
    assert '\'=No; "sorry",\ncafé' in [row["response"] for row in rows]
    with pytest.raises(InputError, match="may hold labels"):
        command("review", run)
    with (run / "review.csv").open("w", encoding="cp1252", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows({**row, "label": "Yes"} for row in rows)
    assert "unreviewed" not in command("review", run, "--labels", run / "review.csv").stdout
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["rules"][0]["labels"], len(summary["agreement"])) == (6, 3)


@pytest.mark.parametrize(
    "text",
    [
        f"trial_id,label\n{A},yes\n{B},no\n",
        f'\ufeffsep=;\r\nMy review;;\r\n\r\nLabel ;Trial ID;note\r\nTRUE;{A};"a;\nb"\r\n;;\r\n0;{B}\r\n',
        f'"trial_id"\t"label"\n{A.upper()}\t Y \n{B}\tFALSE\n{A}\t\ntrial_id\tlabel\n',
    ],
)
def test_a_sheet_is_read_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "sheet.csv").write_bytes(text.encode())
    assert read_sheet(tmp_path / "sheet.csv") == {A[2:]: True, B[2:]: False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"trial_id,label\n{A},x", "line 2: the label 'x' is unclear"),
        ("trial_id,label\n1.2E+15,yes", "is not a trial_id"),
        (f"trial_id,label\n{A},yes\n{A},no", "both yes and no"),
        (f'trial_id,label\n{A},yes,"oops\n{B},no', "not valid CSV"),
        (f"trial_id,label\n{A},", "has no labels"),
        ("id,verdict", "has no header"),
    ],
)
def test_an_ambiguous_sheet_is_refused(tmp_path, text, message):
    (tmp_path / "sheet.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_sheet(tmp_path / "sheet.csv")
