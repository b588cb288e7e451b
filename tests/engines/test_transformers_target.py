"""A hook changes a loaded model's replies and not its weights, so it must keep stored replies from being reused."""

import functools
import warnings
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers.models.llama import modeling_llama

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe.api.targets import find_probe_target, find_target
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.meta import describe_model
from tests.support.checkpoints import share_one_tokenizer
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.sweeps import suite_data
from tests.support.tiny_models import build, tokens

SMALL = suite_data(lengths=[100], depths=["50%"], repeats=1, max_tokens=4)


def nothing(*_):
    return None


def wrap_forward(module):
    original = module.forward
    module.forward = functools.wraps(original)(lambda *args: original(*args))


def under_accelerate(module):
    wrap_forward(module)
    add_hook_to_module(module, AlignDevicesHook())


class OwnHook(ModelHook):
    pass


class Steered(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.strength = inner, 2.0

    def forward(self, states):
        return self.strength * self.inner(states)


HOOKS = {
    "wrapper module": lambda module: setattr(module, "up_proj", Steered(module.up_proj)),
    "hook": lambda module: module.register_forward_hook(nothing),
    "pre-hook": lambda module: module.register_forward_pre_hook(functools.partial(nothing, 1)),
    "global hook": lambda _: register_module_forward_hook(nothing),
    "global pre-hook": lambda _: register_module_forward_pre_hook(nothing),
    "wrapped forward": wrap_forward,
    "another module's forward": lambda module: setattr(
        module, "forward", type(module)(module.config).forward
    ),
    "forward under accelerate's": under_accelerate,
    "forward over accelerate's": lambda module: wrap_forward(add_hook_to_module(module, AlignDevicesHook())),
    "own accelerate hook": lambda module: add_hook_to_module(
        add_hook_to_module(module, AlignDevicesHook()), OwnHook(), append=True
    ),
}


@pytest.fixture(autouse=True)
def one_tokenizer(monkeypatch):
    share_one_tokenizer(monkeypatch)


def fingerprint(model, **options):
    return prepare(SMALL, (model, raw_tokenizer()), **options).plan.target.fingerprint


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hooked_model_is_new_on_each_call_unless_it_is_tagged(kind):
    model = build("llama")
    plain = fingerprint(model)
    with ExitStack() as stack:
        handle = HOOKS[kind](model.model.layers[1].mlp)
        stack.callback(getattr(handle, "remove", nothing))
        assert len({plain, fingerprint(model), fingerprint(model)}) == 3
        # Replies from packed passes were stored under the plain fingerprint and the tag.
        tagged = {fingerprint(model, model_version="steered") for _ in range(2)}
        assert len(tagged) == 1 and digest(plain, "steered") not in tagged


@pytest.mark.parametrize("family", ["llama", "peft"])
def test_the_libraries_own_hooks_and_hooks_that_were_removed_change_nothing(family):
    model = build(family)
    plain, (first, second) = fingerprint(model), model.get_decoder().layers
    model(tokens(5), output_hidden_states=True)
    model.enable_input_require_grads()
    for _ in range(2):
        add_hook_to_module(first, AlignDevicesHook(), append=True)
    remove_hook_from_module(add_hook_to_module(second, AlignDevicesHook()))
    second.register_forward_hook(nothing).remove()
    assert first._forward_hooks and "forward" in vars(first) and "forward" in vars(second)
    assert fingerprint(model) == plain


def test_a_replaced_helper_or_a_decorated_forward_counts_as_a_hook(monkeypatch):
    loaded = build("llama"), raw_tokenizer()
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: states)
    assert "a replaced rotate_half" in find_target(loaded, None).hooks
    monkeypatch.undo()
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", torch.no_grad()(lambda self, states: states))
    assert "a forward of your own" in find_target(loaded, None).hooks


@pytest.mark.slow
def test_compiling_is_no_hook():
    model = build("llama")
    plain, mlp = fingerprint(model), model.model.layers[0].mlp
    assert not find_target((torch.compile(model), raw_tokenizer()), None).hooks
    mlp.forward = torch.compile(mlp.forward)
    assert fingerprint(model) == plain
    del mlp.forward
    wrap_forward(mlp)
    mlp.forward = torch.compile(mlp.forward)
    assert fingerprint(model) != plain


def test_a_new_hook_gives_the_replies_of_a_fresh_folder(tmp_path):
    model = build("llama", vocab_size=len(raw_tokenizer()))

    def run(**options):
        return attnprobe.run(SMALL, model, raw_tokenizer(), progress=False, **options)

    before = run(out=tmp_path)
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.warns(UserWarning, match=r"a forward hook on model\.norm.*model_version"):
        after = run(out=tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*hook")
        assert after["response"].tolist() == run()["response"].tolist() != before["response"].tolist()


def test_a_hooked_judge_is_new_on_each_call_and_still_known_as_the_model_under_test():
    loaded = build("llama"), raw_tokenizer()
    loaded[0].register_forward_hook(nothing)
    first, second = (prepare(SMALL, loaded, judge=loaded) for _ in range(2))
    assert first.judge.fingerprint != second.judge.fingerprint
    assert all(words in " ".join(first.warnings) for words in ("not independent", "stored verdicts"))


def test_probe_and_explain_need_the_sweeps_hooks_and_reuse_nothing():
    loaded = build("llama"), raw_tokenizer()
    with loaded[0].register_forward_hook(nothing):
        meta = describe_model(prepare(SMALL, loaded, model_version="steered").plan.target)
        assert len({find_probe_target(meta, loaded, None, None).fingerprint for _ in range(2)}) == 2
        packed = replace(meta, provenance={key: meta.provenance[key] for key in ("hooks", "dtype")})
        with pytest.raises(attnprobe.InputError, match="Run the sweep again"):
            find_probe_target(packed, loaded, None, None)
        with (
            loaded[0].lm_head.register_forward_hook(nothing),
            pytest.raises(attnprobe.InputError, match="has a forward hook on the model and 1 more"),
        ):
            find_probe_target(meta, loaded, None, None)
    with pytest.raises(attnprobe.InputError, match="had a forward hook on the model"):
        find_probe_target(meta, loaded, None, None)
