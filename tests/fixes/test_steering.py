"""Steering as a fix: in a suite's trials, and in a user's own `generate` calls."""

import json

import pytest
import torch

import attnprobe
from tests.support.fixable_models import AHOY, FACT, FORMAT, fates, quoting
from tests.support.planted import RULE, planted, planted_by_distance, planted_suite
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.steering import chat_ids, fix_folder, generated
from tests.support.sweeps import shown
from tests.support.tiny_models import build, masked

CODE = "The door code is {canary}"  # it ends where the template goes on
SETTINGS = [
    {"bias": 3},
    {"bias": 5, "heads": [[0, 1], [1, 2]]},
    {"near": True},
    {"near": True, "bias": 2, "rows": 5},
]


def test_a_bias_in_generate_equals_eager_attention_with_that_mask(tmp_path):
    model, ids = build("llama", len(raw_tokenizer())), chat_ids()
    plain = generated(model, ids).logits[0]
    with attnprobe.steer(model, raw_tokenizer(), fix_folder(tmp_path, {"bias": 3})):
        steered = generated(model, ids)
    whole, (start, stop) = steered.sequences[:, :-1], attnprobe.find_span(raw_tokenizer(), ids, AHOY)
    bias = torch.zeros(model.config.num_hidden_layers, 1, whole.shape[1], whole.shape[1], device=whole.device)
    bias[..., ids.shape[1] - 32 :, start:stop] = 3
    with masked(model, bias), torch.no_grad():
        expected = model(whole).logits[0, ids.shape[1] - 1 :]
    torch.testing.assert_close(torch.cat(steered.logits), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(plain, expected[:1], atol=1e-3)
    assert torch.equal(generated(model, ids).logits[0], plain) and "generate" not in vars(model)


def test_a_prefill_in_chunks_is_steered_in_every_chunk(tmp_path):
    model, ids = build("llama", len(raw_tokenizer())), chat_ids()
    with attnprobe.steer(model, raw_tokenizer(), fix_folder(tmp_path, {"bias": 3})):
        whole = generated(model, ids, 1).logits[0]
        settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        chunked = model.generate(ids, prefill_chunk_size=ids.shape[1] - 2, **settings).logits[0]
    torch.testing.assert_close(chunked, whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", SETTINGS, ids=json.dumps)
def test_a_trial_has_the_reply_that_steer_gives_in_use_whichever_rule_it_is_for(tmp_path, settings):
    model, tokenizer = build("llama", len(raw_tokenizer())), raw_tokenizer()
    rules = {**FORMAT, "questions": ["Is it raining?", "So then, " * 12]}, {**FACT, "text": CODE}
    suite = quoting(*rules, lengths=[160], repeats=1, max_tokens=5, controls=False)
    plain = attnprobe.run(suite, model, tokenizer, progress=False)
    fixed = suite | {"fixes": [{"rule": "fact", "steer": settings}]}
    trials = attnprobe.run(fixed, model, tokenizer, out=tmp_path / "run", progress=False)
    assert (trials["attention_mass"] != plain["attention_mass"])[trials["arm"] == "sweep"].all()
    with attnprobe.steer(model, tokenizer, fix_folder(tmp_path, settings, CODE)):
        for trial in (shown(tmp_path / "run", name) for name in trials["trial_id"]):
            reply = generated(model, torch.tensor([trial["token_ids"]]), 5).sequences[0, -5:]
            assert reply.tolist() == trial["reply_token_ids"]
    for follow_up in (attnprobe.explain, attnprobe.probe):
        with pytest.raises(attnprobe.InputError, match="fix"):
            follow_up(tmp_path / "run", model, tokenizer)


def test_a_call_that_would_go_unsteered_is_refused(tmp_path):
    model, ids = build("llama", len(raw_tokenizer())), chat_ids()
    with attnprobe.steer(model, raw_tokenizer(), fix_folder(tmp_path, {"bias": 3})):
        with pytest.raises(attnprobe.InputError, match="does not hold the rule"):
            generated(model, chat_ids("You work here."))
        with pytest.raises(attnprobe.InputError, match="one prompt a call"):
            generated(model, torch.cat([ids, ids.flip(1)]))
    with (
        attnprobe.steer(model, raw_tokenizer(), fix_folder(tmp_path, {"bias": 3, "heads": [[40, 0]]})),
        pytest.raises(attnprobe.InputError, match="mean nothing on another"),
    ):
        generated(model, ids)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "winner"), [(planted, "steer bias"), (planted_by_distance, "steer near")])
def test_the_steering_that_answers_the_planted_cause_is_found_and_works_in_use(tmp_path, make, winner):
    model, tokenizer = make()
    attnprobe.run(
        planted_suite(role="user", moves="none", depths=None), model, tokenizer, out=tmp_path, progress=False
    )
    result = attnprobe.fix(tmp_path, model, tokenizer, steer=True, progress=False)
    (rule,) = result["rules"]
    assert rule["outcome"] == "fixed" and rule["candidate"].startswith(winner) and rule["added_tokens"] == 0
    assert fates(result, "bird")["place last"]["adherence"] == 0
    ids = chat_ids(RULE["text"], "So then, " * 80)
    with attnprobe.steer(model, tokenizer, tmp_path / "fix"):
        steered = generated(model, ids, 1)
    replies = [tokenizer.decode(one.sequences[0, -1]) for one in (generated(model, ids, 1), steered)]
    assert replies == ["No", "Yes"]
