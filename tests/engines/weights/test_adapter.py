"""An adapter is applied whole, or refused."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from attnprobe import InputError
from attnprobe.api.targets import find_target
from tests.support.checkpoints import edit_json, image_text_model, save, share_one_tokenizer
from tests.support.tiny_models import build, tokens

each_engine = pytest.mark.parametrize("engine", ["transformers", "vllm"])


@pytest.fixture(autouse=True)
def one_tokenizer(monkeypatch):
    share_one_tokenizer(monkeypatch)


def with_adapter(model, folder, **settings):
    config = peft.LoraConfig(
        **{"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **settings}
    )
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def target(model, adapter, engine="transformers"):
    load = {"device_map": "cpu"} if engine == "transformers" else {}
    return find_target({"backend": engine, "model": str(model), "adapter": str(adapter), "load": load}, None)


def renamed(old, new):
    return lambda weights: {key.replace(old, new): value for key, value in weights.items()}


@each_engine
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            renamed(".layers.", ".language_model.layers."),
            "8 of its 8 weights match no module.*language_model",
        ),
        (renamed("layers.1.", "layers.7."), "4 of its 8 weights match no module.*layers.7"),
        (
            lambda weights: {k: v for k, v in weights.items() if ".1." not in k},
            "no weights for model.layers.1",
        ),
        (lambda weights: {k: v.repeat(2, 2) for k, v in weights.items()}, "size mismatch"),
    ],
)
def test_an_adapter_whose_weights_do_not_match_is_refused(change, cause, engine, tiny_folder, tmp_path):
    with_adapter(build("llama"), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(change({key: value.clone() for key, value in load_file(file).items()}), file)
    with pytest.raises(InputError, match=f"does not fit.*{cause}"):
        target(tiny_folder, tmp_path, engine)


@each_engine
def test_an_adapter_for_another_architecture_is_refused(engine, tiny_folder, tmp_path):
    with_adapter(build("gpt2"), tmp_path, target_modules=["c_attn"], fan_in_fan_out=True)
    with pytest.raises(InputError, match=r"does not fit.*c_attn"):
        target(tiny_folder, tmp_path, engine)


def test_a_damaged_adapter_is_refused(tiny_folder, tmp_path):
    with_adapter(build("llama"), tmp_path)
    edit_json(tmp_path / "adapter_config.json", modules_to_save=["lm_head"])
    with pytest.raises(InputError, match=r"does not fit.*lm_head"):
        target(tiny_folder, tmp_path)
    (tmp_path / "adapter_model.safetensors").write_text("cut short")
    with pytest.raises(InputError, match="Cannot read the weights of the adapter"):
        target(tiny_folder, tmp_path)


def assert_applied(adapted, model, adapter):
    ids, loaded = tokens(9).cpu(), target(model, adapter).backend._load_model()
    with torch.no_grad():
        assert_close(loaded(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"], "layers_to_transform": [1]},
        {"target_modules": "all-linear", "rank_pattern": {"q_proj": 2}},
        {"target_modules": ["embed_tokens", "lm_head"], "task_type": "CAUSAL_LM"},
    ],
)
def test_an_adapter_that_fits_is_applied(settings, tiny_folder, tmp_path):
    adapted = with_adapter(AutoModelForCausalLM.from_pretrained(tiny_folder), tmp_path, **settings)
    target(tiny_folder, tmp_path, "vllm")
    assert_applied(adapted, tiny_folder, tmp_path)


@pytest.mark.slow
def test_an_image_text_models_adapter_need_not_cover_its_vision_tower(tmp_path):
    model, adapter = image_text_model("mistral3"), tmp_path / "adapter"
    save(model, tmp_path / "model")
    adapted = with_adapter(model, adapter, target_modules=r".*language_model.*\.q_proj")
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    target(tmp_path / "model", adapter, "vllm")
    assert_applied(adapted, tmp_path / "model", adapter)


@pytest.mark.slow
def test_an_adapter_of_the_text_half_alone_is_refused_for_vllm_which_builds_the_whole(tmp_path):
    folder = save(image_text_model("qwen3_5"), tmp_path / "model")
    adapted = with_adapter(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    assert_applied(adapted, folder, tmp_path / "adapter")
    with pytest.raises(InputError, match="from a Qwen3_5ForConditionalGeneration"):
        target(folder, tmp_path / "adapter", "vllm")
