"""A stored steering fix, and plain `generate` calls to apply it to."""

from attnprobe_harness.fixes.result import FixResult, SteeringFix, write_fix
from tests.support.fixable_models import AHOY
from tests.support.real_tokenizers import raw_tokenizer


def fix_folder(folder, settings, wording=AHOY):
    """Write a fix that steers the rule with this wording, and return its folder."""
    steering = [SteeringFix("format", [wording], settings)]
    write_fix(folder, FixResult([], [], [], [], steering, "", [], True, "tiny", "tiny@1", ""))
    return folder


def chat_ids(system=f"You work here. {AHOY} Be kind.", question="So then, " * 30):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return raw_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]


def generated(model, ids, count=4):
    """Return the greedy output of `generate`, with its logits."""
    return model.generate(
        ids, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
