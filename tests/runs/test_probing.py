"""`probe`, on runs whose replies came from elsewhere. tests/integration probes real vLLM's."""

import json
import shutil
from random import Random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import attnprobe
from attnprobe import InputError, RunStopped
from attnprobe.api.attention import probe_folder
from attnprobe.api.scoring import score_folder
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe.engines import transformers_engine, vllm_settings
from attnprobe.engines.vllm_engine import VllmEngine
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.analysis.token_agreement import token_agreement
from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.merge import merge
from attnprobe_harness.store.shards import Shard
from tests.support.loopback import Fails, Says
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.sweeps import shown, small, stored_tables
from tests.support.tiny_models import build, eager_mass

pytestmark = pytest.mark.slow
SUITE = small(lengths=120, repeats=2)  # 4 cells of 4 trials


@pytest.fixture
def entry(tiny_folder, monkeypatch):
    """vLLM's place is taken by an engine whose replies are not the model's, which the probe must notice."""

    def babble(_, requests, follow_ups):
        for request in requests:
            tokens = Random(request.id).choices(range(100, 9000), k=6)
            yield Reply(request, raw_tokenizer().decode(tokens), "length", 0.0, 6, tokens)

    monkeypatch.setattr(VllmEngine, "generate", babble)
    monkeypatch.setattr(vllm_settings, "require_vllm", lambda: None)
    return {"backend": "vllm", "model": str(tiny_folder)}


def sweep(entry, folder, suite=SUITE, **options):
    return attnprobe.run(suite, entry, out=folder, progress=False, **options)


def probe(folder, model=None, **options):
    return attnprobe.probe(folder, model, progress=False, **options)


def test_attention_belongs_to_the_reply_that_was_scored(entry, tmp_path):
    swept = sweep(entry, tmp_path)
    with pytest.raises(InputError, match="no attention for this trial"):
        attnprobe.load_attention(tmp_path, swept["trial_id"][0])
    trials = probe(tmp_path)
    assert trials[["trial_id", "response", "adhered"]].equals(swept[["trial_id", "response", "adhered"]])
    model = AutoModelForCausalLM.from_pretrained(entry["model"], attn_implementation="eager")
    for row in trials[trials["arm"] != "absent"].itertuples():
        trial, tensors = shown(tmp_path, row.trial_id), attnprobe.load_attention(tmp_path, row.trial_id)
        ids, last = torch.tensor([trial["token_ids"] + trial["reply_token_ids"][:-1]]), row.prompt_tokens - 1
        for name, rows in eager_mass(model, ids, trial["spans"])[0].items():
            np.testing.assert_allclose(tensors[f"prompt/{name}"], rows[0, ..., last], atol=1e-5)
            np.testing.assert_allclose(tensors[f"reply/{name}"], rows[0, ..., last + 1 :].mean(-1), atol=1e-5)
        assert row.attention_mass == pytest.approx(tensors["prompt/rule"].mean())
        assert (row.probe_tokens, row.probe_agreement, row.probe_weight) == (6, 0, 1)
    assert token_agreement(stored_tables(tmp_path)).is_suspiciously_low


def test_a_transformers_sweep_keeps_its_attention_and_agrees_with_itself(tiny_folder, tmp_path):
    with pytest.warns(UserWarning, match="none is probed again"):
        swept = sweep(str(tiny_folder), tmp_path, probe=4)
    trials, fidelity = probe(tmp_path), token_agreement(stored_tables(tmp_path))
    assert trials["attention_mass"].equals(swept["attention_mass"])
    assert (
        fidelity.same_tokens
        == fidelity.tokens
        == swept.drop_duplicates("request_id")["completion_tokens"].sum()
    )
    assert not fidelity.is_suspiciously_low


def test_a_sample_is_weighted_and_a_larger_one_adds_to_it(entry, tmp_path):
    few = sweep(entry, tmp_path, probe=6)
    assert few["probe_tokens"].count() == 6
    assert few.groupby(["arm", "depth"], dropna=False)["probe_weight"].sum().tolist() == [4] * 4
    files = {file: file.stat().st_mtime_ns for file in tmp_path.glob("attention/*/*")}
    more = probe(tmp_path, sample=10)
    assert more["probe_tokens"].count() == len([*tmp_path.glob("attention/*/*")]) == 10
    assert all(file.stat().st_mtime_ns == written for file, written in files.items())


def test_running_out_of_memory_names_the_cell_and_loses_nothing(entry, tmp_path, monkeypatch):
    sweep(entry, tmp_path)
    real = transformers_engine.teacher_force

    def fails_with_filler(lanes, pack, *rest):
        if len(pack.requests[0].prompt) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(lanes, pack, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(transformers_engine, "teacher_force", fails_with_filler)
        with pytest.raises(RunStopped, match=r"on door at 120 tokens, .* take about 0.0 GB. Free the device"):
            probe(tmp_path)
    assert stored_tables(tmp_path).trials["probe_tokens"].count() == 2
    assert stored_tables(tmp_path).unprobed == 14
    assert probe(tmp_path)["probe_tokens"].count() == 16


def test_shards_of_a_probe_equal_one_process(entry, tmp_path):
    sweep(entry, tmp_path / "whole")
    split = shutil.copytree(tmp_path / "whole", tmp_path / "split")
    for index in range(2):
        probe_folder(split, None, None, 10, Shard(index, 2), visible=False)
        merge([split], split)
        assert bool(stored_tables(split).unprobed) == (index == 0)
    ours, theirs = stored_tables(split).trials, probe(tmp_path / "whole", sample=10)
    assert ours["probe_weight"].equals(theirs["probe_weight"])
    for trial_id in ours.dropna(subset="attention_mass")["trial_id"]:
        found, expected = (attnprobe.load_attention(run, trial_id) for run in (split, tmp_path / "whole"))
        np.testing.assert_allclose(found["prompt/rule"], expected["prompt/rule"], atol=1e-6)


def test_another_tokenizer_adapter_rope_or_shape_is_refused(entry, tmp_path):
    run, size = tmp_path / "run", len(raw_tokenizer())
    sweep(entry, run)
    build("peft", vocab_size=size).save_pretrained(tmp_path / "adapter")
    build("llama", vocab_size=size, num_hidden_layers=1).save_pretrained(tmp_path / "shallow")
    for change, cause in [
        ({"tokenizer": "openai-community/gpt2"}, "The tokenizer of"),
        ({"adapter": str(tmp_path / "adapter")}, "The adapter of"),
        ({"rope": {"rope_type": "linear", "factor": 2.0}}, "The RoPE setting of"),
        ({"load": {"hf_overrides": {"rope_parameters": {"rope_theta": 5e5}}}}, "The RoPE setting of"),
        ({"model": str(tmp_path / "shallow"), "tokenizer": entry["model"]}, "The shape of"),
    ]:
        with pytest.raises(InputError, match=cause):
            probe(run, {**entry, **change})
    assert stored_tables(run).meta.probe is None


def test_the_runs_own_rope_is_used_and_its_quantisation_flagged(entry, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0}
    load = {"quantization": "fp8", "tensor_parallel_size": 2, "hf_overrides": {"rope_scaling": rope}}
    sweep({**entry, "load": load}, tmp_path / "run")
    expected = sweep({"model": entry["model"], "rope": rope}, None)["attention_mass"].dropna().tolist()
    assert probe(tmp_path / "run")["attention_mass"].dropna().tolist() == pytest.approx(expected, abs=1e-5)
    assert 'quantisation differs: {"quantization": "fp8"} in the sweep, none in' in "\n".join(
        run_notes(stored_tables(tmp_path / "run"))
    )


def test_code_that_a_run_names_is_not_trusted(entry, tmp_path):
    sweep({**entry, "load": {"trust_remote_code": True}}, tmp_path)
    with pytest.raises(InputError, match="runs code of its own"):
        probe(tmp_path)


def our_count(call):
    return len(
        raw_tokenizer().apply_chat_template(call.body["messages"], add_generation_prompt=True)["input_ids"]
    )


def in_shards(folder, suite, entry):
    for index in range(2):
        run_sweep(prepare(suite, entry), folder, Progress(), Budget(), visible=False, shard=Shard(index, 2))
    merge([folder], folder)


def probe_in_shards(folder, model=None):
    for index in range(2):
        probe_folder(folder, model, None, None, Shard(index, 2), visible=False)
    merge([folder], folder)
    return stored_tables(folder)


def test_probes_of_an_earlier_sample_do_not_bias_the_next(entry, tmp_path):
    sweep(entry, tmp_path / "grown", {**SUITE, "repeats": 1}, probe=100)
    grown, fresh = (sweep(entry, tmp_path / name, probe=5) for name in ("grown", "fresh"))
    assert grown["probe_weight"].equals(fresh["probe_weight"])
    assert grown["probe_tokens"].count() == 5
    assert stored_tables(tmp_path / "grown").probed_outside_sample > 0


def test_a_sampled_trial_with_no_answer_gives_its_place_to_another(entry, tmp_path, monkeypatch):
    drawn = set(sweep(entry, None, probe=1).dropna(subset="probe_tokens")["request_id"])
    babble = VllmEngine.generate

    def fails_where_drawn(*arguments):
        for reply in babble(*arguments):
            yield Reply(reply.request, "", "error", 0.0, error="no") if reply.request.id in drawn else reply

    monkeypatch.setattr(VllmEngine, "generate", fails_where_drawn)
    trials = sweep(entry, tmp_path, probe=1)
    assert trials.groupby(["arm", "depth"], dropna=False)["probe_weight"].sum().tolist() == [3] * 4


def test_a_probe_that_never_began_is_pending(entry, tmp_path, monkeypatch):
    sweep(entry, tmp_path)
    monkeypatch.setattr(transformers_engine, "choose_scheduler", Mock(side_effect=torch.OutOfMemoryError()))
    with pytest.raises(RunStopped):
        probe(tmp_path)
    assert stored_tables(tmp_path).unprobed == 16


def test_a_sharded_probe_keeps_a_later_verdict_of_a_python_check(entry, tmp_path):
    run, check = tmp_path / "run", tmp_path / "verdict.py"
    suite = small({"check": {"python": f"{check}:check"}}, lengths=120, repeats=2, score_first=8)
    check.write_text("def check(*_, **__): return True")
    in_shards(run, suite, entry)
    assert stored_tables(run).trials["adhered"].all()
    check.write_text("def check(*_, **__): return False")
    score_folder(run, suite, None, None, Budget())
    assert probe_in_shards(run).trials["adhered"].tolist() == [False] * 16


def test_a_sharded_probe_teacher_forces_replies_that_were_retried_unsharded(server, tiny_folder, tmp_path):
    def script(call):
        return Fails(500) if call.number == 3 else Says("Yes", prompt_tokens=our_count(call))

    server.script, entry = script, server.entry(tokenizer=str(tiny_folder))
    in_shards(tmp_path, SUITE, entry)
    assert not stored_tables(tmp_path).complete
    sweep(entry, tmp_path)
    trials = probe_in_shards(tmp_path, str(tiny_folder)).trials
    assert trials["probe_tokens"].tolist() == [1] * 16

    # The row that chose to end the reply is measured too, as in a transformers sweep.
    trial = shown(tmp_path, trials["trial_id"][0])
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, attn_implementation="eager")
    ids = torch.tensor([trial["token_ids"] + raw_tokenizer().encode("Yes", add_special_tokens=False)])
    expected = eager_mass(model, ids, trial["spans"])[0]["rule"][0, ..., -1].mean().item()
    assert trial["attention_mass_reply"] == pytest.approx(expected, abs=1e-5)


def test_a_served_run_is_probed_where_the_server_read_our_tokens(server, tiny_folder, tmp_path):
    def script(call):
        return Says("It is so.", prompt_tokens=our_count(call) + ("Which" in call.texts[-1]))

    server.script = script
    server.run(SUITE, out=tmp_path, tokenizer=str(tiny_folder))
    with pytest.raises(InputError, match="Name the weights"):
        probe(tmp_path)
    trials = probe(tmp_path, str(tiny_folder))
    assert trials["probe_tokens"].fillna(0).tolist() == [0 if "Which" in q else 4 for q in trials["question"]]
    assert "taken on trust" in json.dumps(stored_tables(tmp_path).meta.probe)


def test_a_run_counted_in_a_stand_in_tokenizer_is_refused_before_the_sweep(server, tiny_folder, tmp_path):
    with pytest.raises(InputError, match="token ids that its model read are not known"):
        sweep(server.entry(), tmp_path, probe=4)
    assert not server.calls
