"""Small random checkpoints in the shapes of real configs, saved as users keep them."""

import json

import torch
import transformers

from attnprobe.engines import local_model
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.tiny_models import SHAPE, WINDOW

ROPE = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {**ROPE, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
PIXTRAL = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 4,
}

# Each image-text model's own settings: for its text half, and for its vision tower.
IMAGE_TEXT = {
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, {**PIXTRAL, "model_type": "pixtral"}),
    "qwen3_vl": ({"rope_parameters": MROPE}, {**QWEN_VISION, "deepstack_visual_indexes": [0]}),
    "qwen3_5": ({**LINEAR, "rope_parameters": {**MROPE, "partial_rotary_factor": 1.0}}, QWEN_VISION),
    "gemma4": (GEMMA4, None),
}


def share_one_tokenizer(monkeypatch):
    """Give every model the same tokenizer, so that a folder needs no tokenizer files."""
    monkeypatch.setattr(local_model, "load_tokenizer", lambda *_: raw_tokenizer())


def image_text_model(model_type):
    """Build a small random image-text model whose vocabulary fits the shared tokenizer."""
    text, vision = IMAGE_TEXT[model_type]
    size = len(raw_tokenizer())
    text = {**SHAPE, **text, "vocab_size": size, "eos_token_id": 2}
    if model_type == "gemma4":
        text["vocab_size_per_layer_input"] = size
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision and {**vision}
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    raw_tokenizer().save_pretrained(folder)
    return folder


def edit_json(file, **changes):
    """Change keys of a JSON file. A value of None removes its key."""
    data = {**json.loads(file.read_text()), **changes}
    file.write_text(json.dumps({key: value for key, value in data.items() if value is not None}))
