"""`attnprobe.run` on models from disk, from the Hub and from memory."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3TextConfig

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe.engines.weights import hardware
from attnprobe.engines.weights.checkpoint import apply_rope, trained_window
from attnprobe_harness.store.columns import read_trial
from attnprobe_harness.store.folder import open_run
from tests.support.real_tokenizers import SMOL, raw_tokenizer
from tests.support.sweeps import suite_data
from tests.support.tiny_models import build, eager_mass

SMALL = suite_data(lengths=[100], depths=["50%"], repeats=1, max_tokens=4)


def run(model, tokenizer=None, data=SMALL, **options):
    return attnprobe.run(data, model, tokenizer, progress=False, **options)


@pytest.mark.slow
def test_a_real_model_equals_generate_and_eager_attention(tmp_path):
    data = suite_data(lengths=[150], depths=["0%", "60%"], repeats=1, max_tokens=6)
    trials = run({"model": SMOL, "load": {"dtype": "float32", "device_map": "cpu"}}, data=data, out=tmp_path)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")
    assert trials["model_version"].str.fullmatch(f"{SMOL}@[0-9a-f]{{12}}").all()
    assert trials["attention_mass"].isna().tolist() == (trials["arm"] == "absent").tolist()
    for row in trials[trials["arm"] == "sweep"].itertuples():
        with open_run(tmp_path) as opened:
            trial = read_trial(opened, row.trial_id)
        inputs = raw_tokenizer().apply_chat_template(
            trial["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        ids = inputs["input_ids"]
        assert ids[0].tolist() == trial["token_ids"]
        written = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert row.response == raw_tokenizer().decode(written, skip_special_tokens=True).strip()
        mass = {name: rows[0, ..., -1] for name, rows in eager_mass(model, ids, trial["spans"])[0].items()}
        tensors = load_file(tmp_path / "attention" / f"{row.request_id}.safetensors")
        for name in ("rule", "question", "filler", "placebo", "sink"):
            np.testing.assert_allclose(tensors[f"prompt/{name}"], mass[name], atol=2e-5)
        per_token = {name: mass[name].mean() / sum(b - a for a, b in trial["spans"][name]) for name in mass}
        assert row.attention_mass == pytest.approx(mass["rule"].mean().item(), abs=1e-6)
        assert row.attention_lift == pytest.approx((per_token["rule"] / per_token["filler"]).item(), rel=1e-4)


def test_adapter_and_rope_from_an_entry_equal_a_model_built_with_them(tiny_folder, tmp_path):
    size = len(raw_tokenizer())
    with_adapter = build("peft", vocab_size=size)
    with_adapter.save_pretrained(tmp_path / "adapter")
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    with_rope = build("llama", vocab_size=size, rope_parameters={**rope, "rope_theta": 1e4})
    plain = run(str(tiny_folder))["attention_mass"].dropna().tolist()
    for entry, model in [({"adapter": str(tmp_path / "adapter")}, with_adapter), ({"rope": rope}, with_rope)]:
        found = run({"model": str(tiny_folder), **entry})["attention_mass"].dropna().tolist()
        assert found == pytest.approx(
            run(model, raw_tokenizer())["attention_mass"].dropna().tolist(), abs=1e-6
        )
        assert found != pytest.approx(plain, abs=1e-4)


def test_edited_weights_never_reuse_a_reply(tmp_path):
    model = build("llama", vocab_size=len(raw_tokenizer()))
    first = run(model, raw_tokenizer(), out=tmp_path)
    assert run((model, raw_tokenizer()), out=tmp_path).equals(first)
    with torch.no_grad():
        model.model.layers[1].self_attn.q_proj.weight[3, 3] += 1
    edited = run(model, raw_tokenizer(), out=tmp_path)
    tagged = run(model, raw_tokenizer(), out=tmp_path, model_version="hooked")
    assert len({*first["request_id"], *edited["request_id"], *tagged["request_id"]}) == 3 * len(first)
    assert edited["case_id"].equals(first["case_id"])


def test_planning_needs_no_weights(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(attnprobe.InputError, match="exceed the window of 8,192"):
        run(str(folder), data=suite_data(lengths=["32k"]))
    weights = sum(weight.numel() for weight in AutoModelForCausalLM.from_pretrained(tiny_folder).parameters())
    assert prepare(SMALL, str(folder)).plan.target.memory(1000) == 4 * (weights + 1000 * 2 * 2 * 2 * 8)


def test_weights_that_the_checkpoint_lacks_are_refused(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 3}))
    with pytest.raises(attnprobe.InputError, match="would be random"):
        run(str(folder))


def test_a_sampled_sweep_is_repeatable(tiny_folder):
    data = {**SMALL, "samples": 3, "sampling": {"temperature": 1}}
    first = run(str(tiny_folder), data=data)["response"]
    assert first.equals(run(str(tiny_folder), data=data)["response"])
    assert first.nunique() == len(first)


@pytest.mark.parametrize(
    ("stored", "device", "capable", "expected"),
    [
        (torch.bfloat16, "cpu", True, torch.bfloat16),
        (torch.bfloat16, "cpu", False, torch.float32),
        (torch.bfloat16, "cuda", False, torch.float32),
        (torch.float16, "cuda", True, torch.float16),
        (torch.float16, "cpu", True, torch.float32),
        (None, "cuda", True, torch.float32),
    ],
)
def test_bfloat16_is_chosen_only_where_the_hardware_has_it(stored, device, capable, expected, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: capable)
    assert hardware.choose_dtype(None, stored, device) == expected


@pytest.mark.parametrize(
    ("rope", "window"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"type": "linear", "factor": 2.0}, 81920),
        ({"rope_type": "dynamic", "factor": 2.0}, 81920),
        ({"rope_theta": 5e6}, 40960),
    ],
)
def test_rope_scaling_sets_the_window(rope, window):
    config = AutoConfig.for_model("qwen3", max_position_embeddings=40960)
    apply_rope(config, rope, "qwen3")
    assert trained_window(config) == window


def test_rope_scaling_leaves_sliding_layers_alone():
    config = Gemma3TextConfig()
    apply_rope(config, {"rope_type": "linear", "factor": 8.0}, "gemma")
    kinds = {layer: settings["rope_type"] for layer, settings in config.rope_parameters.items()}
    assert kinds == {"full_attention": "linear", "sliding_attention": "default"}
