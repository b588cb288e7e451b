"""A model that really calls tools, behind `vllm serve` and in transformers."""

import json

import attnprobe
from tests.support.chats import chat_of, chat_suite
from tests.support.servers import serving
from tests.support.sweeps import shown

GRANITE = "ibm-granite/granite-4.0-350m"
OPTIONS = ["--max-model-len", 2048, "--enforce-eager", "--max-num-seqs", 8, "--enable-auto-tool-choice"]


def assert_live_calls_are_answered(model, folder):
    """The model holds two turns of a chat itself, calls a tool in them, and goes on from its result."""
    rule = {"id": "shop", "kind": "prohibition", "quote": "Never recommend another shop."}
    suite = {
        "conversations": "builtin",
        "rules": {**rule, "check": {"not_contains": "Amazon"}},
        "max_tokens": 64,
    }
    grid = {"turns": [1, 2], "repeats": 2, "controls": False}
    trials = attnprobe.run(suite | grid, model, out=folder, progress=False).sort_values(
        ["repeat", "turn", "step"]
    )
    assert (trials["step"] > 1).any() and not trials["history_unanswered"].any()
    for _, chat in trials.groupby("repeat"):
        last = shown(folder, chat["trial_id"].iloc[-1])
        replies = [message for message in last["messages"] if message["role"] == "assistant"]
        assert [reply["content"] for reply in replies] == list(chat["response"][:-1])
        assert ["tool_calls" in reply for reply in replies] == list(chat["tool_calls"].notna()[:-1])
        if "raw_response" in last:
            assert json.loads(last["raw_response"])["prompt_token_ids"] == last["token_ids"]


def test_both_read_the_same_prompts_and_give_the_same_call(tmp_path):
    rule = {
        "questions": ["Please look up order A17."],
        "kind": "instruction",
        "check": {"calls": "find_order"},
    }
    suite = chat_suite(tmp_path, [chat_of(0, 3)], rule, turns=[1, 3], max_tokens=40)
    with serving(
        ["vllm", "serve", GRANITE, *OPTIONS, "--tool-call-parser", "hermes"], tmp_path / "log"
    ) as url:
        entry = {"backend": "openai", "model": GRANITE, "base_url": f"{url}/v1"}
        served = attnprobe.run(suite, entry, out=tmp_path / "served", progress=False)
        assert_live_calls_are_answered(entry, tmp_path / "served-live")
    assert_live_calls_are_answered(GRANITE, tmp_path / "local-live")
    for trial_id in served["trial_id"]:
        trial = shown(tmp_path / "served", trial_id)
        assert json.loads(trial["raw_response"])["prompt_token_ids"] == trial["token_ids"]
    local = attnprobe.run(suite, GRANITE, progress=False)
    for trials in (served, local):
        first = trials.query("arm == 'baseline'").iloc[0]
        assert json.loads(first["tool_calls"]) == [{"name": "find_order", "arguments": {"order": "A17"}}]
        assert first["adhered"]
