"""Small random models of real architectures, built from their configs."""

from contextlib import contextmanager
from copy import deepcopy

import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

WINDOW = 12
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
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
    # Its scan starts from nothing when it is given several tokens.
    "jamba": (
        "jamba",
        {
            **SHAPE,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
    ),
}

# The last two layers read the keys of the first two.
SHARING = {
    **SHAPE,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "layer_types": MIXED["layer_types"] * 2,
    "vocab_size_per_layer_input": 97,
    "hidden_size_per_layer_input": 4,
    "initializer_range": 0.1,  # their attention logits are not scaled down
}
SHARED_KEYS = {
    "gemma4": (
        "gemma4_text",
        {**SHARING, "global_head_dim": 16, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    ),
    "gemma3n": ("gemma3n_text", {**SHARING, "laurel_rank": 4, "altup_num_inputs": 2}),
}


def around_attention(kind):
    """Return settings with a recurrent layer on each side of attention, so that its output reaches a state."""
    return {**SHAPE, "num_hidden_layers": 4, "layer_types": [kind, "full_attention"] * 2}


MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
DELTA_NET = {
    **around_attention("linear_attention"),
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "initializer_range": 0.15,
}
QWEN3_5 = {**DELTA_NET, "head_dim": 32, "rope_parameters": {**MROPE, "partial_rotary_factor": 0.25}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "initializer_range": 0.15}
GRANITE = {
    **MAMBA2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 48,
    "position_embedding_type": "rope",
}
HYBRIDS = {
    "hybrid": ("lfm2", {**SHAPE, "layer_types": ["conv", "full_attention"]}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_next": ("qwen3_next", {**DELTA_NET, **EXPERTS, "shared_expert_intermediate_size": 8}),
    "granite_mamba": (  # it ends in a recurrent layer
        "granitemoehybrid",
        {**SHAPE, **GRANITE, "num_hidden_layers": 3, "layer_types": ["attention", "attention", "mamba"]},
    ),
    "falcon_h1": ("falcon_h1", {**SHAPE, **MAMBA2, "mamba_d_ssm": 32}),  # both kinds in each layer
}

# The class of a hybrid, with attention in every layer.
ATTENTION_ONLY = {"granite": ("granitemoehybrid", {**SHAPE, **GRANITE, "layer_types": ["attention"] * 2})}

VISION = {"hidden_size": 16, "intermediate_size": 16}
QWEN_VISION = {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
# Queries grow with their position from 16 on, which the prompts go past.
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 512.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.1,
}
# The type of each, its language model's settings, and its other parts.
IMAGE_TEXT = {
    "mistral3": (
        "mistral3",
        {**SHAPE, "model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE, "initializer_range": 0.15},
        {
            "vision_config": {
                **VISION,
                "model_type": "pixtral",
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
            }
        },
    ),
    "qwen3_vl": ("qwen3_vl", {**SHAPE, "rope_parameters": MROPE}, {"vision_config": QWEN_VISION}),
    "qwen3_5_vl": ("qwen3_5", QWEN3_5, {"vision_config": QWEN_VISION}),
    "gemma4_vl": ("gemma4", SHARED_KEYS["gemma4"][1], {}),
}


def build(family, vocab_size=97, **overrides):
    if family in IMAGE_TEXT:
        model_type, text, parts = deepcopy(IMAGE_TEXT[family])
        text = {**SPECIAL_TOKENS, **text, "vocab_size": vocab_size, **overrides}
        return _made(transformers.AutoModelForImageTextToText, model_type, {"text_config": text, **parts})
    model_type, settings = {**FAMILIES, **UNSHARABLE, **SHARED_KEYS, **HYBRIDS, **ATTENTION_ONLY}[family]
    return build_type(model_type, lora=family == "peft", vocab_size=vocab_size, **{**settings, **overrides})


def build_type(model_type, lora=False, **settings):
    model = _made(transformers.AutoModelForCausalLM, model_type, {**SPECIAL_TOKENS, **settings})
    if lora:
        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"], init_lora_weights=False
        )
        model = peft.get_peft_model(model, adapter)
    return model.to(DEVICE).eval()


def _made(auto_class, model_type, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = auto_class.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if name.endswith(
            "A_log"
        ):  # as it starts out, a state fades within a token, and its loss would not show
            weight.data.fill_(-3)
    return model.to(DEVICE).eval()


def tokens(length, batch=1, seed=0):
    return torch.randint(3, 97, (batch, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@torch.no_grad()
def eager_mass(model, ids, spans, **inputs):
    """Return eager attention's mass by span, as [batch, layers, heads, positions], and its logits."""
    output = model(ids, output_attentions=True, use_cache=False, **inputs)
    weights = torch.stack([layer for layer in output.attentions if layer is not None], dim=1).cpu()
    mass = {
        name: sum((weights[..., a:b].sum(-1) for a, b in ranges), torch.zeros(weights.shape[:-1]))
        for name, ranges in spans.items()
    }
    return mass, output.logits


@contextmanager
def masked(model, mask):
    """Add `mask`, [layers, heads, queries, keys], to the mask that each layer's eager attention is given."""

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
