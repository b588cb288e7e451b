import pytest
import torch

from attnprobe import find_span
from tests.support.real_tokenizers import raw_tokenizer

PROMPT = "Intro text. Begin every reply with BANANA. 東京は晴れ 🙂 café time. Intro again."


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece-no-system"])
@pytest.mark.parametrize(
    "text", ["Begin every reply with BANANA.", "京は晴", "🙂 café", "ANAN", "Intro text", "again."]
)
def test_the_span_is_the_tokens_that_overlap_the_text(kind, text):
    encoding = raw_tokenizer(kind)(PROMPT, add_special_tokens=False, return_offsets_mapping=True)
    start = PROMPT.index(text)
    overlapping = [
        i for i, (a, b) in enumerate(encoding["offset_mapping"]) if a < start + len(text) and b > start
    ]
    ids = torch.tensor([encoding["input_ids"]])
    assert find_span(raw_tokenizer(kind), ids, text) == (overlapping[0], overlapping[-1] + 1)


@pytest.mark.parametrize(("text", "message"), [("Intro", "more than once"), ("absent", "not in the prompt")])
def test_text_that_is_not_there_exactly_once_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        find_span(raw_tokenizer(), raw_tokenizer()(PROMPT)["input_ids"], text)
