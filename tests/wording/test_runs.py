"""What the user is told about shards and probes whose work is not in a run's tables."""

from dataclasses import replace

import pytest
import typer

from attnprobe.api.sweep import prepare, run_sweep
from attnprobe.cli import trials
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.shards import Shard
from tests.support.sweeps import small, sweep


def test_merge_names_the_missing_shard_and_its_trials(server, tmp_path, capsys):
    for index in (0, 2):
        prepared = prepare(small(lengths=250, repeats=3), server.entry())
        run_sweep(prepared, tmp_path, Progress(), Budget(), visible=False, shard=Shard(index, 3))
    with pytest.raises(typer.Exit):
        trials.merge([tmp_path])
    messages = capsys.readouterr().err
    assert "Shards not found: 1/3." in messages
    assert "Missing: 6 trials of door at 250 tokens, repeats 0" in messages


def test_the_notes_count_the_work_that_is_left_out(tmp_path):
    tables = sweep(tmp_path, small())
    probed = replace(
        tables,
        meta=replace(tables.meta, probe={"model_version": "prober", "sample": None, "cautions": []}),
        trials=tables.trials.assign(probe_tokens=6, probe_agreement=0.0),
        unmerged=1,
        unprobed=14,
        probed_outside_sample=2,
    )
    notes = run_notes(probed)
    assert "Shards with work that is left out here: 1" in notes[0]
    for phrase in ("Replies not probed yet: 14", "outside this sample", "too few for rounding"):
        assert phrase in "\n".join(notes)
