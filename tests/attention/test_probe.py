import pytest
import torch
import transformers
from torch.testing import assert_close

from attnprobe import AttentionProbe, UnsupportedModelError
from tests.support.tiny_models import (
    FAMILIES,
    MIXED,
    SHAPE,
    WINDOW,
    Largest,
    build,
    build_type,
    eager_mass,
    tokens,
)

SPANS = {"early": [(3, 9)], "late": [(30, 36)], "split": [(0, 1), (20, 33)]}
every_family = pytest.mark.parametrize("family", FAMILIES)


def assert_mass(probe, expected, rows):
    for name in expected:
        assert probe.mass[name].dtype == torch.float32
        assert_close(probe.mass[name], expected[name][..., rows], atol=1e-5, rtol=0)


@every_family
def test_prefill_equals_eager(family):
    model, ids = build(family), tokens(40, batch=2)
    expected, logits = eager_mass(model, ids, SPANS)
    with AttentionProbe(model, SPANS, rows=32) as probe:
        probed = model(ids).logits
    assert probe.layers == [0, 1]
    assert_mass(probe, expected, slice(8, 40))
    assert_close(probed, logits, atol=1e-4, rtol=0)
    assert expected["late"][..., -1].std() > 0.01


@every_family
@pytest.mark.parametrize("cache", [None, "static"])
def test_decoding_past_the_window_equals_eager(family, cache):
    model, ids = build(family), tokens(40)
    settings = {"max_new_tokens": 2 * WINDOW, "min_new_tokens": 2 * WINDOW, "do_sample": False}
    plain = model.generate(ids, **settings)
    with AttentionProbe(model, SPANS, rows=2) as probe:
        probed = model.generate(ids, cache_implementation=cache, disable_compile=True, **settings)
    assert torch.equal(probed, plain)
    assert_mass(probe, eager_mass(model, plain[:, :-1], SPANS)[0], slice(38, None))


@every_family
def test_a_prompt_fed_in_chunks_equals_eager(family):
    model, ids = build(family), tokens(40)
    expected, logits = eager_mass(model, ids, SPANS)
    with AttentionProbe(model, SPANS, rows=15, prompt_length=40) as probe:
        output = model.generate(
            ids, max_new_tokens=1, prefill_chunk_size=9, output_logits=True, return_dict_in_generate=True
        )
    assert_mass(probe, expected, slice(25, 40))
    assert_close(output.logits[0], logits[:, -1], atol=1e-4, rtol=0)


@every_family
def test_left_padding_equals_eager(family):
    model, ids = build(family), tokens(40, batch=2)
    mask = torch.ones_like(ids)
    mask[0, :5] = 0
    expected, logits = eager_mass(model, ids, SPANS, attention_mask=mask)
    with AttentionProbe(model, SPANS, rows=30) as probe:
        probed = model(ids, attention_mask=mask).logits
    assert_mass(probe, expected, slice(10, 40))
    assert_close(probed[:, 5:], logits[:, 5:], atol=1e-4, rtol=0)


def test_logits_are_bit_identical_to_the_fused_kernel():
    model, ids = build("llama").cpu(), tokens(40).cpu()
    model.set_attn_implementation("sdpa")
    with AttentionProbe(model, SPANS):
        probed = model(ids).logits
    assert torch.equal(probed, model(ids).logits)


def test_the_language_model_beside_a_vision_tower_is_measured():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config={**SHAPE, **MIXED, "vocab_size": 97}, vision_config=vision)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ids = tokens(40).cpu()
    with AttentionProbe(model, SPANS, rows=4) as probe:
        model(ids)
    assert_mass(probe, eager_mass(model, ids, SPANS)[0], slice(36, 40))


def test_a_span_outside_the_window_is_reported_invisible():
    model = build("gemma3")
    with AttentionProbe(model, SPANS) as probe:
        model(tokens(40))
    assert probe.visible["early"][0, :, 0].tolist() == [0, 6]
    assert probe.visible["split"][0, :, 0].tolist() == [5, 14]
    assert probe.mass["early"][0, 0].max() == 0


def test_a_hybrid_names_the_layers_it_measured():
    model, ids = build("hybrid"), tokens(40)
    with AttentionProbe(model, SPANS) as probe:
        model(ids)
    assert probe.layers == [1]
    assert_mass(probe, eager_mass(model, ids, SPANS)[0], slice(39, 40))


def test_mass_sums_to_one_under_autocast():
    model, ids = build("llama"), tokens(40)
    with (
        torch.autocast(ids.device.type, dtype=torch.bfloat16),
        AttentionProbe(model, {"all": (0, 40)}) as probe,
    ):
        model(ids)
    assert_close(probe.mass["all"], torch.ones(1, 2, 4, 1), atol=1e-6, rtol=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_no_tensor_is_quadratic(family):
    model = build(family)
    with AttentionProbe(model, SPANS, rows=32), Largest() as largest:
        model(tokens(1000), logits_to_keep=1)
    assert 0 < largest.elements < 1000 * 1000 / 4


@pytest.mark.parametrize(
    ("model_type", "name", "settings"),
    [
        ("bloom", "BloomForCausalLM", {"hidden_size": 32, "n_layer": 1, "n_head": 4}),
        ("mpt", "MptForCausalLM", {"d_model": 32, "n_layers": 1, "n_heads": 4}),
        ("mamba", "MambaForCausalLM", {"hidden_size": 32, "num_hidden_layers": 1}),
    ],
)
def test_a_model_that_cannot_be_measured_is_refused_by_name(model_type, name, settings):
    model = build_type(model_type, vocab_size=97, **settings)
    with pytest.raises(UnsupportedModelError, match=name), AttentionProbe(model, SPANS):
        model(tokens(40))


def test_the_model_is_restored_after_an_exception():
    model = build("llama")
    with pytest.raises(KeyError), AttentionProbe(model, SPANS):
        raise KeyError
    assert model.config._attn_implementation == "eager"
    with AttentionProbe(model, SPANS) as probe:
        model(tokens(40))
    assert probe.mass["early"].shape == (1, 2, 4, 1)


def right_padded(model):
    model(tokens(40), attention_mask=torch.arange(40, device=model.device)[None] < 38)


@pytest.mark.parametrize(
    ("spans", "use", "message"),
    [
        ({"rule": (30, 50)}, lambda model: model(tokens(40)), "prompt has 40"),
        ({"rule": (9, 3)}, None, "start < stop"),
        ({"rule": "text"}, None, "Give \\(start, stop\\)"),
        (SPANS, lambda model: (model(tokens(40)), model(tokens(50))), "new block for each prompt"),
        (SPANS, right_padded, "Pad on the left"),
        (SPANS, lambda model: model(tokens(40), attention_mask=torch.zeros(1, 1, 40, 40)), "4D mask"),
    ],
)
def test_misuse_is_an_error_and_never_a_number(spans, use, message):
    model = build("llama")
    with pytest.raises(ValueError, match=message), AttentionProbe(model, spans):
        use(model)
