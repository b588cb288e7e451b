"""Moved keys against a shorter prompt, and value weighting against eager attention."""

import math

import pytest
import torch

from attnprobe import AttentionProbe, UnsupportedModelError
from tests.support.tiny_models import SHAPE, build, build_type, eager_mass, tokens

OPENING, FILLER, QUESTION = 9, 700, 6
WIDE = {"sliding_window": 1000}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 2048}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    **{name: (lambda name=name: build(name)) for name in ("llama", "peft")},
    **{
        name: (lambda name=name: build(name, **WIDE))
        for name in ("qwen3", "mistral", "gemma2", "gemma3", "gpt_oss", "phi3", "gemma4", "gemma3n")
    },
    "yarn": lambda: build("llama", rope_parameters=YARN),
    "partial": lambda: build_type("phi", **SHAPE, vocab_size=97, partial_rotary_factor=0.5),
    "interleaved": lambda: build_type("cohere", **SHAPE, vocab_size=97),
    "partial interleaved": lambda: build_type("glm", **SHAPE, vocab_size=97),
    "layers without rope": lambda: build_type("smollm3", **SHAPE, vocab_size=97, no_rope_layers=[1, 0]),
    "latent": lambda: build_type(
        "deepseek_v3", **{**SHAPE, **LATENT, "num_key_value_heads": 4, "head_dim": 4}, vocab_size=97
    ),
}


def long_and_short():
    ids = tokens(OPENING + FILLER + QUESTION)
    return ids, torch.cat([ids[:, :OPENING], ids[:, -QUESTION:]], dim=1)


def moved(model, **settings):
    spans = {"opening": (0, OPENING), "filler": (OPENING, OPENING + FILLER)}
    return AttentionProbe(model, spans, near={"opening": FILLER}, bias={"filler": -math.inf}, **settings)


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_the_opening_moved_near_with_the_filler_hidden_is_the_short_prompt(kind):
    model, (long, short) = MODELS[kind](), long_and_short()
    expected = model(short).logits[:, -QUESTION:]
    with moved(model):
        found = model(long).logits[:, -QUESTION:]
    with AttentionProbe(model, {"filler": (OPENING, OPENING + FILLER)}, bias={"filler": -math.inf}):
        unmoved = model(long).logits[:, -QUESTION:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert (unmoved - expected).abs().max() > 0.01


def test_the_move_lasts_through_the_reply():
    model, (long, short) = build("llama"), long_and_short()
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    with moved(model):
        found = model.generate(long, **settings)
    assert found[0, -8:].tolist() == model.generate(short, **settings)[0, -8:].tolist()


@torch.no_grad()
def test_the_move_is_right_in_bfloat16():
    model, (long, short) = build("llama").bfloat16(), long_and_short()
    with moved(model) as probe:
        model(long)
    with AttentionProbe(model, {"opening": (0, OPENING)}) as expected:
        model(short)
    torch.testing.assert_close(probe.mass["opening"][:, 0], expected.mass["opening"][:, 0], atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("family", "cause"), [("gpt2", "rotary"), ("dynamic_rope", "length"), ("longrope", "length")]
)
def test_keys_that_cannot_be_moved_are_refused_with_the_cause(family, cause):
    with pytest.raises(UnsupportedModelError, match=f"cannot be moved: .*{cause}"), moved(build(family)):
        pass


def test_a_key_that_is_changed_after_its_turn_is_refused():
    model = build_type("hunyuan_v1_dense", **SHAPE, vocab_size=97)
    model.model.layers[0].self_attn.key_layernorm.weight.data = torch.arange(1.0, 9, device=model.device)
    with pytest.raises(UnsupportedModelError, match="more to a key than turn it"), moved(model):
        pass


def test_a_move_past_the_prompts_end_is_refused():
    model = build("llama")
    with (
        pytest.raises(ValueError, match="by 14 at most"),
        AttentionProbe(model, {"a": (0, 5)}, near={"a": 15}),
    ):
        model(tokens(20))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_value_weighting_equals_eager_attention(family):
    model, ids, norms = build(family), tokens(40), []
    hooks = [
        layer.self_attn.v_proj.register_forward_hook(
            lambda *call: norms.append(call[2].view(40, 2, 8).norm(dim=-1).T)
        )
        for layer in model.model.layers
    ]
    weights = torch.stack(model(ids, output_attentions=True).attentions)[:, 0]
    for hook in hooks:
        hook.remove()
    written = weights * torch.stack(norms).repeat_interleave(2, dim=1)[:, :, None]
    expected = (written[..., 30:36].sum(-1) / written.sum(-1))[..., -3:].cpu()
    with AttentionProbe(model, {"span": (30, 36)}, rows=3, weighted="value") as probe:
        model(ids)
    torch.testing.assert_close(probe.mass["span"][0], expected, atol=1e-5, rtol=0)
    assert not torch.allclose(
        expected, eager_mass(model, ids, {"span": [(30, 36)]})[0]["span"][0, ..., -3:], atol=1e-3
    )
