"""Attention that a user wrote either runs or is refused. It is never silently replaced."""

from functools import partial
from types import MethodType

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import attnprobe
from attnprobe import AttentionProbe, UnsupportedModelError
from tests.support.checkpoints import share_one_tokenizer
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.steering import chat_ids, fix_folder, generated
from tests.support.sweeps import shown, small
from tests.support.tiny_models import build, tokens

SUITE = small(lengths=[100], max_tokens=3)


def sharpened(module, query, *rest, **settings):
    return sdpa_attention_forward(module, 3 * query, *rest, **settings)


def projections(module, states):
    projected = (module.q_proj(states), module.k_proj(states), module.v_proj(states))
    return (part.unflatten(-1, (-1, module.head_dim)).transpose(1, 2) for part in projected)


def with_its_own_default(self, hidden_states, attention_mask, **_):
    """A copy of the stock forward, as people patch it, whose eager function is their own."""
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, sharpened)
    output, _ = attend(self, *projections(self, hidden_states), attention_mask)
    return self.o_proj(output.flatten(2)), None


def with_its_own_kernel(self, hidden_states, attention_mask, masked=False, **_):
    mask = {"attn_mask": attention_mask} if masked else {"is_causal": True}
    attend = torch.nn.functional.scaled_dot_product_attention
    output = attend(*projections(self, hidden_states), enable_gqa=True, **mask)
    return self.o_proj(output.transpose(1, 2).flatten(2)), None


def registered(name, function, mask=sdpa_mask):
    def change(model, patch):
        patch.setitem(AttentionInterface._global_mapping, name, function)
        if mask:
            patch.setitem(AttentionMaskInterface._global_mapping, name, mask)
        model.set_attn_implementation(name)

    return change


def in_one_layer(forward):
    def change(model, patch):
        attention = model.model.layers[1].self_attn
        attention.forward = MethodType(forward, attention)

    return change


def under_sdpa(change):
    return lambda model, patch: (model.set_attn_implementation("sdpa"), change(patch))


def replaced_kernel(patch):
    kernel = torch.nn.functional.scaled_dot_product_attention
    patch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: -kernel(*a, **k))


CHANGES = {
    "new name": registered("mine", sharpened),
    "over sdpa": registered("sdpa", sharpened),
    "over eager": registered("eager", sharpened, mask=None),
    "stock function with other arguments": registered(
        "mine", partial(sdpa_attention_forward, is_causal=False)
    ),
    "own mask": registered("sdpa", sdpa_attention_forward, lambda **settings: sdpa_mask(**settings)),
    "no mask": registered("mine", sdpa_attention_forward, mask=None),
    "item of the table": under_sdpa(
        lambda patch: patch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", sharpened)
    ),
    "torch's kernel": under_sdpa(replaced_kernel),
    "eager function": lambda _, patch: patch.setattr(modeling_llama, "eager_attention_forward", sharpened),
    "eager's helper": lambda _, patch: patch.setattr(
        modeling_llama, "repeat_kv", lambda states, copies: states.repeat(1, copies, 1, 1)
    ),
    "class's forward": lambda _, patch: patch.setattr(
        modeling_llama.LlamaAttention, "forward", with_its_own_default
    ),
    "forward with its own default": in_one_layer(with_its_own_default),
    "forward with its own kernel": in_one_layer(with_its_own_kernel),
    "forward that applies the mask": in_one_layer(partial(with_its_own_kernel, masked=True)),
}


@pytest.fixture
def model(monkeypatch):
    share_one_tokenizer(monkeypatch)
    return build("llama", len(raw_tokenizer()))


def refused():
    return pytest.raises(
        UnsupportedModelError, match=r"would never run|bypasses transformers' AttentionInterface"
    )


@pytest.mark.parametrize("change", CHANGES)
def test_attention_that_would_not_run_or_not_be_measured_is_refused(change, model, monkeypatch, tmp_path):
    CHANGES[change](model, monkeypatch)
    implementation = model.config._attn_implementation
    with refused():
        attnprobe.run(SUITE, model, raw_tokenizer(), progress=False)
    with refused(), AttentionProbe(model, {"rule": (1, 3)}):
        model(tokens(8))
    with refused(), attnprobe.steer(model, raw_tokenizer(), fix_folder(tmp_path, {"bias": 3})):
        generated(model, chat_ids())
    assert model.config._attn_implementation == implementation
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_stored_run_of_the_same_weights_does_not_stand_in_for_it(model, monkeypatch, tmp_path):
    loaded = {"model": model, "tokenizer": raw_tokenizer(), "progress": False}
    attnprobe.run(SUITE, out=tmp_path, **loaded)
    CHANGES["new name"](model, monkeypatch)
    for call in (
        partial(attnprobe.run, SUITE, out=tmp_path),
        partial(attnprobe.probe, tmp_path),
        partial(attnprobe.explain, tmp_path),
        partial(attnprobe.intervene, tmp_path, bias=2.0),
    ):
        with refused():
            call(**loaded)


def test_a_patched_forward_that_keeps_the_stock_attention_runs(model, tmp_path):
    attention = model.model.layers[0].self_attn
    stock = attention.forward
    attention.forward = lambda hidden_states, **rest: stock(-hidden_states, **rest)
    trials = attnprobe.run(SUITE, model, raw_tokenizer(), out=tmp_path, model_version="a", progress=False)
    for trial in (shown(tmp_path, name) for name in trials["trial_id"]):
        whole = generated(model, torch.tensor([trial["token_ids"]]), 3).sequences[0]
        assert trial["reply_token_ids"] == whole[len(trial["token_ids"]) :].tolist()


def test_a_function_that_the_model_does_not_use_changes_nothing(model, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", sharpened)
    model.set_attn_implementation("sdpa")
    with AttentionProbe(model, {"all": (0, 8)}) as probe:
        model(tokens(8))
    torch.testing.assert_close(probe.mass["all"], torch.ones(1, 2, 4, 1))
