"""`device_map: auto` on made-up GPUs: transformers places an empty model of a real size under our limits."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import accelerate

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe.api.targets import find_probe_target, find_target
from tests.support.checkpoints import share_one_tokenizer
from tests.support.sweeps import suite_data

GB = 10**9
LAYERS, CACHE_PER_TOKEN = 8, 2 * 8 * 128 * 2 * 4  # bytes, for each layer
# The weights and the cache of Llama 3.1 8B (16 GB, and 17 GB at 128k), in a quarter as many layers.
SIZES = {"num_hidden_layers": LAYERS, "num_attention_heads": 128, "num_key_value_heads": 32, "head_dim": 128}
SIZES |= {"intermediate_size": 57_344, "vocab_size": 128_256, "max_position_embeddings": 131_072}


class Placed(Exception):
    pass


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Gives the process GPUs with this many GB free. Loading then gives the model with no weights, placed."""
    AutoConfig.for_model("llama", dtype="bfloat16", **SIZES).save_pretrained(tmp_path)
    share_one_tokenizer(monkeypatch)

    def use(*sizes, stop=False):
        def free(given=None):
            return dict(given or {**{gpu: int(size * GB) for gpu, size in enumerate(sizes)}, "cpu": 500 * GB})

        def place(_, config, device_map, dtype, max_memory=None, **__):
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype)
            model.hf_device_map = accelerate._get_device_map(model, device_map, max_memory, None)
            if stop:
                raise Placed(model)
            return model, {"missing_keys": []}

        monkeypatch.setattr(accelerate, "accelerate_max_memory", free)
        monkeypatch.setattr("attnprobe.engines.weights.loader.get_max_memory", free)
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", place)

    return use


def entry(folder, **load):
    return {"model": str(folder), "load": {"device_map": "auto", "dtype": "bfloat16", **load}}


def load(folder, tokens, **settings):
    target = find_target(entry(folder, **settings), None)
    target.reserve_context(tokens)
    return target.backend._load_model()


def taken(model, tokens):
    """GB on each device. A layer that is offloaded runs on the first GPU, and keeps its cache there."""
    used = Counter()
    for name, weight in model.named_parameters():
        places = model.hf_device_map.items()
        device = next(at for module, at in places if not module or f"{name}.".startswith(f"{module}."))
        used[device] += weight.nbytes / GB
        if "k_proj" in name:
            used[device if isinstance(device, int) else 0] += CACHE_PER_TOKEN * tokens / GB
    return used


def test_a_sweep_leaves_room_for_its_longest_prompt_on_each_gpu(gpus, tmp_path):
    gpus(12, 40, stop=True)
    suite = suite_data(lengths=[200, 120_000], depths=["50%"], repeats=1)
    with pytest.raises(Placed) as placed:
        attnprobe.run(suite, entry(tmp_path), progress=False)
    used = taken(placed.value.args[0], 120_000)
    assert used.keys() == {0, 1} and used[0] < 12 and used[1] < 40


@pytest.mark.slow
def test_a_probe_leaves_room_for_the_runs_longest_prompt(gpus, tmp_path):
    gpus(12, 40)
    plan = prepare(suite_data(repeats=1), entry(tmp_path)).plan
    meta = replace(plan.description(), lengths=[200, 120_000])
    assert taken(find_probe_target(meta, entry(tmp_path), None, None).backend._load_model(), 120_000)[0] < 12


@pytest.mark.parametrize("sizes", [(24,), (14, 14)])
def test_weights_that_fit_stay_on_the_gpus_with_a_warning_that_the_cache_does_not(sizes, gpus, tmp_path):
    gpus(*sizes)
    with pytest.warns(UserWarning, match=r"too little GPU memory for a cache of 120,000 tokens \(15.7 GB\)"):
        assert "cpu" not in taken(load(tmp_path, 120_000), 0)


def test_weights_that_never_fitted_make_room_too_and_say_where_they_are(gpus, tmp_path):
    gpus(16)
    with pytest.warns(UserWarning, match="kept on the CPU"):
        used = taken(load(tmp_path, 60_000), 60_000)
    assert used["cpu"] and 8 < used[0] < 16


def test_the_users_own_limits_stand(gpus, tmp_path):
    gpus(12, 40)
    model = load(tmp_path, 120_000, max_memory={"cpu": 100 * GB})
    assert set(model.hf_device_map.values()) == {"cpu"}


def test_max_memory_names_gpus_by_their_numbers(gpus, tmp_path):
    gpus(80, 80)
    model = load(tmp_path, 1000, max_memory={0: 10 * GB, 1: 10 * GB})
    assert set(model.hf_device_map.values()) == {0, 1}
