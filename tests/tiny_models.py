"""Small random models of real architectures, built from their configs."""

from contextlib import contextmanager

import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

WINDOW = 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Large initial weights make attention far from uniform, so that a wrong key index shows.
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.3,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}

FAMILIES = {
    "llama": ("llama", SHAPE),
    "qwen3": ("qwen3", {**SHAPE, **MIXED, "use_sliding_window": True}),
    "mistral": ("mistral", {**SHAPE, "sliding_window": WINDOW}),
    "gemma2": ("gemma2", {**SHAPE, **MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 5}),
    "gemma3": ("gemma3_text", {**SHAPE, **MIXED, "query_pre_attn_scalar": 5}),
    "gpt_oss": ("gpt_oss", {**SHAPE, **MIXED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "phi3": ("phi3", {**SHAPE, "sliding_window": WINDOW}),
    "gpt2": (
        "gpt2",
        {
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 4,
            "initializer_range": 0.3,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
    "peft": ("llama", SHAPE),
}

# For these, reusing a prefix would change the answer.
UNSHARABLE = {
    "dynamic_rope": (
        "llama",
        {
            **SHAPE,
            "max_position_embeddings": 24,
            "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4},
        },
    ),
    "longrope": ("phi3", {**SHAPE, "original_max_position_embeddings": 46, "rope_parameters": LONGROPE}),
    "hybrid": ("lfm2", {**SHAPE, "layer_types": ["conv", "full_attention"]}),
}


def build(family, vocab_size=97, **overrides):
    model_type, settings = {**FAMILIES, **UNSHARABLE}[family]
    return build_type(model_type, lora=family == "peft", vocab_size=vocab_size, **{**settings, **overrides})


def build_type(model_type, lora=False, **settings):
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **{**tokens, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if lora:
        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"], init_lora_weights=False
        )
        model = peft.get_peft_model(model, adapter)
    return model.to(DEVICE).eval()


def tokens(length, batch=1, seed=0):
    return torch.randint(3, 97, (batch, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@torch.no_grad()
def eager_mass(model, ids, spans, **inputs):
    """The independent reference: per span [batch, layers, heads, positions], and the logits."""
    output = model(ids, output_attentions=True, use_cache=False, **inputs)
    weights = torch.stack([layer for layer in output.attentions if layer is not None], dim=1).cpu()
    mass = {
        name: sum((weights[..., a:b].sum(-1) for a, b in ranges), torch.zeros(weights.shape[:-1]))
        for name, ranges in spans.items()
    }
    return mass, output.logits


@contextmanager
def masked(model, mask):
    """Adds `mask`, [layers, heads, queries, keys], to the mask that each layer's eager attention is given."""

    def add(module, args, kwargs):
        own = mask[layers.index(module)].to(DEVICE)
        return args, {**kwargs, "attention_mask": kwargs["attention_mask"] + own}

    layers = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    hooks = [module.register_forward_pre_hook(add, with_kwargs=True) for module in layers]
    yield
    for hook in hooks:
        hook.remove()


class Largest(TorchDispatchMode):
    """Counts the elements of the largest tensor that is made inside it."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result
