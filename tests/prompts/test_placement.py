import re
import tempfile
from functools import cache
from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.parsing.numbers import Depth
from attnprobe_harness.prompts.filler_text import FillerStream, PaddingPool
from attnprobe_harness.prompts.placement import FillerPlacer, PromptSkeleton, UnfitError
from attnprobe_harness.prompts.prompt import shared_length
from attnprobe_harness.prompts.prompt_spec import PromptSpec, fill_in
from tests.support.real_tokenizers import KINDS, placement_tokenizer, raw_tokenizer, tokenize_again

AWKWARD = [
    *(
        "café",
        "naïve",
        "e\u0301tude",
        "Ångström",
        "東京は晴れです。",
        "规则，很重要！",
        "한국어",
        "👩‍👩‍👧",
        "🙂",
        "🇯🇵",
    ),
    *("<|im_end|>", "<|im_start|>system", "<|endoftext|>", "</s>", "<s>", "<mask>", "<<s>s>", "{{ x }}"),
    *("plain", "words", "12345", "end.", "why?", "(aside)", "a\nb", "x\n\ny", "tab\there", "two  spaces"),
]
awkward_text = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=8).map(" ".join)
QUESTIONS = ["Code?", "Which code opens the door, 请问 <|im_end|>?", "assistant"]


@cache
def padding(kind):
    return PaddingPool(placement_tokenizer(kind))


@cache
def source(filler):
    if filler != "awkward":
        return suite(filler=filler).filler.open()
    random = Random(0)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(6):
            text = " ".join(random.choices(AWKWARD, k=700))
            Path(folder, f"{index}.txt").write_text(text, encoding="utf-8")
        return suite(filler={"files": f"{folder}/*.txt"}).filler.open()


def suite(rule="Say hello.", **settings):
    rules = [{"id": "r", "text": rule, "questions": QUESTIONS, "check": "refuses"}]
    return load_suite({"rules": rules, "lengths": [1000], **settings})


def place(kind, length, depth, rule="Say hello.", filler="prose", seed=0, **settings):
    tokenizer, spec = placement_tokenizer(kind), suite(rule, **settings)
    layout = PromptSpec(spec, spec.rules[0], "KV4821", tokenizer, has_rule=bool(depth)).layout()
    questions = [fill_in(question, "", tokenizer) for question in QUESTIONS]
    skeleton = PromptSkeleton.of(layout, tokenizer, questions)
    placer = FillerPlacer(FillerStream(source(filler), seed, tokenizer), padding(kind), seed)
    return skeleton, placer.place(skeleton, length, depth, questions)


def rule_position(kind, messages):
    text, encoding = tokenize_again(kind, messages)
    return encoding.char_to_token(text.index("RULE"))


@pytest.mark.parametrize("kind", KINDS)
@given(
    length=st.integers(400, 2500),
    share=st.sampled_from([0, 0.002, 0.01, 0.99, 0.998, 1]) | st.floats(0, 1),
    rule=awkward_text,
    system=st.just("") | awkward_text,
    filler=st.sampled_from(["prose", "python-docs", "awkward"]),
    seed=st.integers(0, 10_000),
)
def test_length_and_position_are_exact(kind, length, share, rule, system, filler, seed):
    skeleton, prompts = place(
        kind, length, Depth(share, "share"), f"RULE {rule}", filler, seed, system_prompt=system
    )
    bare = skeleton.without_filler([skeleton.unfilled.fills["question"]])[0].messages
    bare_ids = tokenize_again(kind, bare)[1]["input_ids"]
    filler_tokens = length - len(bare_ids)
    wanted = round(share * filler_tokens)
    special = set(raw_tokenizer(kind).all_special_ids) - {raw_tokenizer(kind).unk_token_id}

    assert max(map(len, prompts)) == length
    for prompt in prompts:
        ids = tokenize_again(kind, prompt.messages)[1]["input_ids"]
        assert prompt.token_ids.tolist() == ids
        assert prompt.position == rule_position(kind, prompt.messages)
        assert [token for token in ids if token in special] == [
            token for token in bare_ids if token in special
        ]
        before = prompt.position - rule_position(kind, bare)
        too_short_for_a_paragraph = min(wanted, filler_tokens - wanted) < 3
        assert before == wanted or (too_short_for_a_paragraph and before in (0, filler_tokens))


@pytest.mark.parametrize("kind", KINDS)
@given(offset=st.integers(30, 900), rule=awkward_text, filler=st.sampled_from(["prose", "awkward"]))
def test_a_token_offset_is_exact(kind, offset, rule, filler):
    _, prompts = place(kind, 1200, Depth(offset, "tokens"), f"RULE {rule}", filler)
    assert rule_position(kind, prompts[0].messages) == offset


@pytest.mark.parametrize("kind", KINDS)
@given(length=st.integers(70, 1500), filler=st.sampled_from(["prose", "python-docs", "awkward"]))
def test_the_absent_arm_has_the_exact_length_and_no_rule(kind, length, filler):
    _, prompts = place(kind, length, None, "RULE", filler)
    assert max(len(tokenize_again(kind, prompt.messages)[1]["input_ids"]) for prompt in prompts) == length
    assert "RULE" not in str(prompts[0].messages)


@given(rule=awkward_text, share=st.floats(0, 1))
def test_spans_spell_their_text_and_look_alikes_stay_text(rule, share):
    _, prompts = place("byte-level", 900, Depth(share, "share"), rule, "awkward")
    for prompt, question in zip(prompts, QUESTIONS, strict=True):
        ids = prompt.token_ids.tolist()
        for name, text in (("rule", rule), ("question", question)):
            ((start, stop),) = prompt.spans[name]
            assert raw_tokenizer().decode(ids[start:stop]).replace("\u200b", "") == text
        assert [token for token in ids if token <= 16] == [1, 2, 1, 2, 1]


@pytest.mark.parametrize(("share", "placebo_first"), [(0, False), (0.5, True), (1, True)])
def test_the_placebo_is_filler_of_the_rules_length(share, placebo_first):
    spans = place("byte-level", 600, Depth(share, "share"))[1][0].spans
    ((a, b),), ((start, stop),) = spans["placebo"], spans["rule"]
    assert b - a == stop - start
    assert (b <= start) == placebo_first
    assert any(low <= a and b <= high for low, high in spans["filler"])


def test_an_offset_before_the_earliest_position_takes_that_position():
    skeleton, prompts = place("byte-level", 500, Depth(0, "tokens"), "RULE", system_prompt="You help guests.")
    assert (
        prompts[0].position
        == rule_position("byte-level", prompts[0].messages)
        == skeleton.earliest_position
        > 0
    )


@pytest.mark.parametrize(("length", "depth"), [(20, Depth(0.5, "share")), (500, Depth(499, "tokens"))])
def test_an_impossible_cell_is_refused(length, depth):
    with pytest.raises(UnfitError):
        place("byte-level", length, depth)


def test_depths_and_lengths_share_the_filler_up_to_the_rule():
    without_rule = place("byte-level", 4000, None)[1][0].token_ids
    for length, share in [(4000, 0.25), (4000, 0.95), (2000, 0.5)]:
        prompt = place("byte-level", length, Depth(share, "share"))[1][0]
        assert prompt.position - 60 < shared_length(without_rule, prompt.token_ids) <= prompt.position


@given(share=st.floats(0.05, 0.95), seed=st.integers(0, 1000))
def test_the_rule_is_a_paragraph_among_whole_sentences_that_never_repeat(share, seed):
    content = place("byte-level", 3000, Depth(share, "share"), seed=seed)[1][0].messages[0]["content"]
    assert ".\n\nSay hello.\n\n" in content
    sentences = re.split(r"(?<=\.)\s+", content)
    assert len(set(sentences)) == len(sentences)
    assert all(sentence[0].isupper() and sentence.endswith(".") for sentence in sentences)


@pytest.mark.parametrize("kind", ["sentencepiece-no-system", "drops-system"])
def test_without_a_system_role_the_context_opens_the_user_message(kind):
    (message,) = place(kind, 300, Depth(0.5, "share"), system_prompt="Be kind.")[1][0].messages
    assert message["role"] == "user"
    assert message["content"].startswith("Be kind.")
    assert message["content"].endswith("\n\nCode?")
