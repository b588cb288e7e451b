"""Real tokenizers, with chat templates that behave as the main families' templates do."""

from functools import cache
from pathlib import Path

from transformers import AutoTokenizer

from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer, load_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}<s>model\n"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TURNS
DROPS_SYSTEM = TURNS.replace("in messages", "in messages if m.role != 'system'")
DATED = "Today is {{ strftime_now('%d %B %Y') }}.\n" + TURNS

KINDS = {
    "byte-level": (SMOL, None),
    "merges-line-breaks": (SMOL, None),
    "base": ("openai-community/gpt2", None),
    "sentencepiece-no-system": ("FacebookAI/xlm-roberta-base", NO_SYSTEM),
    "drops-system": (SMOL, DROPS_SYSTEM),
    "dated": (SMOL, DATED),
}


@cache
def raw_tokenizer(kind="byte-level"):
    name, template = KINDS[kind]
    tokenizer = AutoTokenizer.from_pretrained(name)
    if template:
        tokenizer.chat_template = template
    if kind == "merges-line-breaks":
        # As in Llama 3 and Qwen, one token holds a sentence's end and the break after it.
        tokenizer.add_tokens([".\n\n", ".\n", "\n\n"])
    return tokenizer


@cache
def placement_tokenizer(kind="byte-level"):
    return HuggingFaceTokenizer(raw_tokenizer(kind), ModelEntry(model=kind))


_READ, _PLACING = {}, {}


def reading_once(entry, revision):
    """`load_tokenizer`, which takes half a second. Folders with the same tokenizer files share the result."""
    folder = Path(entry.tokenizer or entry.model)
    files = sorted([*folder.glob("*token*"), *folder.glob("*.jinja")]) if folder.is_dir() else []
    key = tuple(file.read_bytes() for file in files) or (folder, revision)
    if key not in _READ:
        _READ[key] = load_tokenizer(entry, revision)
    return _READ[key]


def placing_once(tokenizer, entry):
    if entry.chat_template or entry.chat_template_kwargs:
        return HuggingFaceTokenizer(tokenizer, entry)
    key = (tokenizer, len(tokenizer), str(tokenizer.chat_template))
    if key not in _PLACING:
        _PLACING[key] = HuggingFaceTokenizer(tokenizer, entry)
    return _PLACING[key]


def tokenize_again(kind, messages):
    """The independent reference: the prompt's text and encoding, as a server would make them."""
    tokenizer = raw_tokenizer(kind)
    if kind == "base":
        text = "".join(f"{m['role'].title()}: {m['content']}\n\n" for m in messages) + "Assistant:"
    else:
        template = tokenizer.chat_template.replace("strftime_now('%d %B %Y')", "'15 January 2025'")
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    return text, tokenizer(text, add_special_tokens=False, verbose=False)
