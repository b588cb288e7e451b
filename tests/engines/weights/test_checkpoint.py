"""From a checkpoint's files to a model: its class, its dtype and its memory."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import attnprobe
from attnprobe.api.targets import find_target
from attnprobe.engines import local_model
from attnprobe.engines.weights import hardware
from attnprobe_harness.store.columns import read_trial
from attnprobe_harness.store.folder import open_run
from tests.support.checkpoints import edit_json, image_text_model, save, share_one_tokenizer
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.sweeps import suite_data
from tests.support.tiny_models import SHAPE, WINDOW, build, build_type, eager_mass, tokens

SMALL = suite_data(lengths=[100], depths=["50%"], repeats=1, max_tokens=4)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def one_tokenizer(monkeypatch):
    share_one_tokenizer(monkeypatch)


@pytest.fixture
def dtype_on(monkeypatch, tmp_path):
    """The dtype that the checkpoint in `tmp_path` gets on a device that has bfloat16."""
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(local_model, "device_name", str)

    def chosen(device, model=tmp_path):
        monkeypatch.setattr(local_model, "best_device", lambda: device)
        target = find_target({"backend": "vllm", "model": str(model)}, None)
        assert target.backend._arguments["dtype"] == target.provenance["dtype"]
        return getattr(torch, target.provenance["dtype"])

    return chosen


def test_a_dtype_given_only_in_text_config_is_used_on_a_gpu(dtype_on, tmp_path):
    AutoConfig.for_model("qwen3_5", text_config={"dtype": "bfloat16"}).save_pretrained(tmp_path)
    assert (dtype_on("cuda"), dtype_on("cpu")) == (BF16, F32)
    edit_json(tmp_path / "config.json", dtype="float32")
    assert dtype_on("cuda") == F32


@pytest.mark.parametrize(
    ("method", "sizes", "expected"),
    [
        ("mxfp4", {torch.uint8: 90, BF16: 9}, BF16),
        ("mxfp4", {}, BF16),
        ("fp8", {torch.float8_e4m3fn: 90, F32: 9, BF16: 3}, BF16),
        ("gptq", {torch.int32: 90, F16: 9}, F16),
        (None, {BF16: 90, F32: 9}, BF16),
        (None, {F32: 90, BF16: 9}, F32),
        (None, {}, F32),
    ],
)
def test_with_no_dtype_in_the_config_the_weights_decide(method, sizes, expected, dtype_on, tmp_path):
    AutoConfig.for_model("gpt_oss").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=method and {"quant_method": method})
    if sizes:
        weights = {str(dtype): torch.zeros(size, dtype=dtype) for dtype, size in sizes.items()}
        save_file(weights, tmp_path / "part.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part.safetensors"}}')
    assert dtype_on("cuda") == expected


def test_the_hub_is_asked_for_the_header_of_weights_that_are_not_downloaded(dtype_on, tmp_path, monkeypatch):
    asked = []

    def header(*place, revision):
        asked.append((*place, revision))
        return SimpleNamespace(parameter_count={"F16": 90, "F32": 9})

    monkeypatch.setattr(hardware, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(hardware, "_first_weights_file", lambda *_: "model.safetensors")
    entry = SimpleNamespace(model="made-up/model")
    checkpoint = SimpleNamespace(entry=entry, commit="0" * 40, config=AutoConfig.for_model("llama"))
    assert hardware.stored_dtype(checkpoint) == F16
    assert asked == [("made-up/model", "model.safetensors", "0" * 40)]


@pytest.mark.parametrize("model_type", ["qwen3_vl", pytest.param("mistral3", marks=pytest.mark.slow)])
def test_an_image_text_checkpoint_equals_generate_and_eager_attention(model_type, tmp_path):
    assert_a_sweep_equals_the_references(image_text_model(model_type), tmp_path)


@pytest.mark.slow
def test_a_checkpoint_with_sinks_equals_generate_and_eager_attention(tmp_path):
    """Its context is long enough for the fused kernel."""
    assert_a_sweep_equals_the_references(build("gpt_oss", vocab_size=len(raw_tokenizer())).cpu(), tmp_path)


def assert_a_sweep_equals_the_references(model, tmp_path):
    run = tmp_path / "run"
    entry = {"model": str(save(model, tmp_path / "model")), "load": {"device_map": "cpu"}}
    trials = attnprobe.run(SMALL, entry, out=run, progress=False)
    row = next(trials[trials["arm"] == "sweep"].itertuples())
    with open_run(run) as opened:
        trial = read_trial(opened, row.trial_id)
    ids = torch.tensor([trial["token_ids"]])
    written = model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
    assert row.response == raw_tokenizer().decode(written, skip_special_tokens=True).strip()
    expected = eager_mass(model, ids, trial["spans"])[0]["rule"][0, ..., -1]
    np.testing.assert_allclose(
        attnprobe.load_attention(run, row.trial_id)["prompt/rule"], expected, atol=1e-5
    )


TEXT_MODELS = {
    "deepseek_v3": {
        **{key: value for key, value in SHAPE.items() if key != "head_dim"},
        "num_key_value_heads": 4,
        "kv_lora_rank": 12,
        "q_lora_rank": 12,
        "first_k_dense_replace": 2,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
    "falcon_h1": {**SHAPE, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "llama4_text": {
        **SHAPE,
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 8,
    },
}


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl", "qwen3_5", "gemma4", *TEXT_MODELS])
def test_the_memory_estimate_is_the_weights_and_the_keys_that_the_model_caches(model_type, tmp_path):
    if model_type in TEXT_MODELS:
        model = build_type(model_type, vocab_size=97, **TEXT_MODELS[model_type]).cpu()
    else:
        model = image_text_model(model_type)
    model.config.save_pretrained(tmp_path)
    if model_type == "qwen3_5":  # whose text half is loaded alone
        model = AutoModelForCausalLM.from_config(model.config)
    with torch.no_grad():
        output = model(tokens(40).cpu(), use_cache=True, logits_to_keep=1)
    cached = 0
    for layer in next(part for part in output.values() if hasattr(part, "layers")).layers:
        if getattr(layer, "keys", None) is not None:
            newest = layer.is_sliding  # which it drops between passes, and needs during one
            cached += (layer.keys[:, :, 0].nbytes + layer.values[:, :, 0].nbytes) * (
                layer.keys.shape[2] + newest
            )
    weights = sum(weight.nbytes for weight in model.parameters())
    assert (
        find_target({"model": str(tmp_path), "load": {"dtype": "float32"}}, None).memory(40)
        == weights + cached
    )
