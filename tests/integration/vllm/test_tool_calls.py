"""A model that really calls tools, behind `vllm serve` and in transformers."""

import json

import attnprobe
from tests.support.chats import chat_of, chat_suite
from tests.support.servers import serving
from tests.support.sweeps import shown

GRANITE = "ibm-granite/granite-4.0-350m"
OPTIONS = ["--max-model-len", 2048, "--enforce-eager", "--max-num-seqs", 8, "--enable-auto-tool-choice"]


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
    for trial_id in served["trial_id"]:
        trial = shown(tmp_path / "served", trial_id)
        assert json.loads(trial["raw_response"])["prompt_token_ids"] == trial["token_ids"]
    local = attnprobe.run(suite, GRANITE, progress=False)
    for trials in (served, local):
        first = trials.query("arm == 'baseline'").iloc[0]
        assert json.loads(first["tool_calls"]) == [{"name": "find_order", "arguments": {"order": "A17"}}]
        assert first["adhered"]
