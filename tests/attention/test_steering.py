"""`bias` and `target`, against eager attention that is handed the same additive mask."""

import math

import pytest
import torch
from torch.testing import assert_close

from attnprobe import AttentionProbe
from tests.support.tiny_models import FAMILIES, WINDOW, Largest, build, eager_mass, masked, tokens

SPANS = {"early": [(3, 9)], "late": [(30, 33), (35, 36)], "wide": [(6, 32)]}
PER_HEAD = torch.tensor([[2.0, -1.0, 0.0, -math.inf], [0.5, 4.0, -3.0, 1.0]])
every_family = pytest.mark.parametrize("family", FAMILIES)


def additive(bias, start, length):
    """[layers, heads, queries, keys]"""
    mask = torch.zeros(2, 4, length, length)
    for name, amount in bias.items():
        for a, b in SPANS[name]:
            mask[:, :, start:, a:b] += torch.as_tensor(amount).expand(2, 4)[..., None, None]
    return mask


@every_family
@pytest.mark.parametrize(
    ("bias", "start"),
    [({"late": 2.0}, 34), ({"early": -math.inf}, 0), ({"late": PER_HEAD, "wide": -1.5, "early": 3}, 0)],
)
def test_biased_logits_equal_eager(family, bias, start):
    model, ids = build(family), tokens(40, batch=2)
    with masked(model, additive(bias, start, 40)):
        expected, logits = eager_mass(model, ids, SPANS)
    with AttentionProbe(model, SPANS, rows=8, bias=bias, bias_from=start) as probe:
        biased = model(ids).logits
    assert_close(biased, logits, atol=1e-4, rtol=0)
    assert_close(probe.mass, {name: mass[..., 32:] for name, mass in expected.items()}, atol=1e-5, rtol=0)
    assert (logits - model(ids).logits).abs().max() > 0.1


@every_family
def test_a_bias_holds_through_chunks_padding_and_decoding(family):
    model, ids, bias = build(family), tokens(40, batch=2), {"late": PER_HEAD, "early": 2.0}
    padding = torch.ones_like(ids)
    padding[0, :2] = 0
    settings = {"max_new_tokens": WINDOW, "min_new_tokens": WINDOW, "do_sample": False, "output_logits": True}
    with AttentionProbe(model, SPANS, prompt_length=40, bias=bias, bias_from=25):
        output = model.generate(
            ids, attention_mask=padding, prefill_chunk_size=9, return_dict_in_generate=True, **settings
        )
    whole = output.sequences[:, :-1]
    padding = torch.cat([padding, torch.ones_like(whole[:, 40:])], dim=1)
    with masked(model, additive(bias, 25, whole.shape[1])):
        logits = model(
            whole, attention_mask=padding, position_ids=(padding.cumsum(1) - 1).clamp(min=0)
        ).logits
    assert_close(torch.stack(output.logits, dim=1), logits[:, 39:], atol=1e-4, rtol=0)


@every_family
def test_a_bias_of_zero_changes_nothing(family):
    model, ids = build(family), tokens(40)
    with AttentionProbe(model, SPANS):
        plain = model(ids).logits
    with AttentionProbe(model, SPANS, bias={"early": 0, "late": torch.zeros(2, 4)}):
        assert torch.equal(model(ids).logits, plain)
    with AttentionProbe(model, SPANS, target={"late": torch.full((2, 4), math.nan)}):
        assert_close(model(ids).logits, plain, atol=2e-5, rtol=0)


@every_family
def test_a_target_is_reached_in_each_head_that_sees_the_span(family):
    model, ids = build(family), tokens(40, batch=2)
    targets = {"early": torch.rand(2, 4, 3) * 0.5 + 1e-4, "late": torch.rand(2, 4) * 0.4 + 1e-4}
    with AttentionProbe(model, SPANS, rows=3, target=targets, bias={"wide": 1.0}, bias_from=37) as probe:
        model(ids)
    for name, wanted in (("early", targets["early"]), ("late", targets["late"][..., None])):
        seen = probe.visible[name][:, :, None] > 0
        assert_close(probe.mass[name], (wanted * seen).expand(2, 2, 4, 3), rtol=1e-3, atol=0)


@every_family
def test_a_target_equals_eager_and_the_reply_keeps_the_last_bias(family):
    """The reference solves one layer at a time, from eager attention's own weights."""
    model, ids, wanted = build(family), tokens(40), torch.rand(2, 4, 3) * 0.8 + 0.01
    with AttentionProbe(model, SPANS, target={"late": wanted}):
        output = model.generate(
            ids, max_new_tokens=5, min_new_tokens=5, output_logits=True, return_dict_in_generate=True
        )
    whole, mask = output.sequences[:, :-1], torch.zeros(2, 4, 44, 44)
    for index in range(2):
        with masked(model, mask):
            mass = eager_mass(model, whole, SPANS)[0]["late"][0, index, :, 37:40]
        amounts = (wanted[index].logit() - mass.logit())[:, [0, 1, 2, 2, 2, 2, 2], None]
        for a, b in SPANS["late"]:
            mask[index, :, 37:, a:b] = amounts
    with masked(model, mask):
        assert_close(torch.stack(output.logits, dim=1), model(whole).logits[:, 39:], atol=1e-4, rtol=0)


def test_a_bias_a_target_for_all_rows_and_a_target_by_row_hold_together():
    model, ids = build("llama"), tokens(40, batch=2)
    by_row = torch.rand(2, 2, 4, 2, generator=torch.Generator().manual_seed(0)) / 2
    settings = {"bias": {"wide": 1.5}, "target": {"late": by_row, "early": 0.3}, "bias_from": 34}
    with AttentionProbe(model, SPANS, rows=6, prompt_length=40, **settings) as probe:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, prefill_chunk_size=13)
    assert_close(probe.mass["early"], torch.full((2, 2, 4, 6), 0.3), atol=1e-5, rtol=0)
    assert_close(probe.mass["late"][..., -2:], by_row, atol=1e-5, rtol=0)


def test_one_probes_mass_is_anothers_target():
    model = build("hybrid")
    with AttentionProbe(model, {"rule": (2, 6)}, rows=4) as short:
        model(tokens(12))
    with AttentionProbe(model, {"rule": (20, 24)}, rows=4, target=short.mass, prompt_length=80) as long:
        model.generate(tokens(80), max_new_tokens=1, prefill_chunk_size=26)
    assert_close(long.mass, short.mass, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("amount", [7.02, -math.inf])
def test_half_precision_does_not_round_the_bias(dtype, amount):
    """Queries of 0 and values that mark the span make the kernel's output the span's mass."""
    model, outputs = build("llama").to(dtype), []
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.zero_()
    marks = torch.zeros(1, 1200, 16, dtype=dtype, device=model.device)
    marks[:, 5] = 1
    attention.v_proj.register_forward_hook(lambda *_: marks)
    attention.o_proj.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0][0, -1, 0].item()))
    with AttentionProbe(model, {"rule": (5, 6)}, bias={"rule": amount}):
        model(tokens(1200))
    assert outputs == [pytest.approx(math.exp(amount) / (math.exp(amount) + 1199), rel=0.005, abs=0)]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.slow
def test_no_tensor_is_quadratic_with_every_row_biased(family):
    model = build(family)
    with AttentionProbe(model, SPANS, bias={"wide": PER_HEAD}, target={"late": 0.2}), Largest() as largest:
        logits = model(tokens(1000), logits_to_keep=1).logits
    assert logits.isfinite().all()
    assert 0 < largest.elements < 1000 * 1000 / 4


def test_rows_that_were_cached_before_the_block_cannot_be_biased():
    model, ids = build("llama"), tokens(40)
    cache = model(ids[:, :35]).past_key_values
    with pytest.raises(ValueError, match="Raise bias_from"), AttentionProbe(model, SPANS, bias={"early": 1}):
        model(ids[:, 35:], past_key_values=cache)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bias": {"rule": 1}}, "no span 'rule'"),
        ({"bias": {"late": math.inf}}, "finite, or -inf"),
        ({"bias": {"late": math.nan}}, "finite, or -inf"),
        ({"bias": {"late": torch.ones(4)}}, "layers, heads"),
        ({"bias": {"late": torch.ones(4, 2)}}, "4 heads"),
        ({"bias": {"late": torch.ones(1, 4)}}, "in layer 1"),
        ({"bias": {"late": torch.ones(3, 4)}}, "2 attention layers"),
        ({"bias": {"late": 1}, "bias_from": -5}, "0 or more"),
        ({"bias": {"late": 1}, "target": {"late": 0.1}}, "both"),
        ({"target": {"late": 20}}, "from 0 to 1"),
        ({"target": {"late": 0.6, "early": 0.6}}, "add up"),
        ({"target": {"late": 0.1, "wide": 0.1}}, "overlap"),
        ({"target": {"late": 0.1}, "bias_from": 40}, "under 40"),
    ],
)
def test_misuse_is_an_error(settings, message):
    model = build("llama")
    with pytest.raises(ValueError, match=message), AttentionProbe(model, SPANS, **settings):
        model(tokens(40))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_half_precision_kernels_agree_with_eager_at_real_head_sizes(dtype, head_dim):
    """A GPU picks its kernel by dtype, head size and shape: square, behind a cache, and one row."""
    model, ids, bias = build("llama", head_dim=head_dim, initializer_range=0.15), tokens(300), {"wide": 3.0}
    with masked(model, additive(bias, 130, 300)):
        mass, expected = eager_mass(model, ids, SPANS)
    unbiased, cache, logits = model(ids).logits, None, []
    with AttentionProbe(model.to(dtype), SPANS, rows=8, prompt_length=300, bias=bias, bias_from=130) as probe:
        for chunk in ids.split([50, 50, 150, 49, 1], dim=1):
            output = model(chunk, past_key_values=cache)
            cache, logits = output.past_key_values, [*logits, output.logits]
    errors = (torch.cat(logits, dim=1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 0.1 < ((unbiased - expected).norm(dim=-1) / expected.norm(dim=-1))[:, 130:].min()
    assert_close(probe.mass["wide"], mass["wide"][..., -8:], atol=0.02, rtol=0)
