"""A real `vllm serve`, through the openai backend."""

import json

import openai
import pytest
import yaml

import attnprobe
from attnprobe.cli.find_failures import report
from tests.support.fixable_models import suite_of
from tests.support.real_tokenizers import SMOL, raw_tokenizer
from tests.support.servers import serving
from tests.support.sweeps import shown, small, stored_tables


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    options = [
        "--max-model-len",
        2048,
        "--enforce-eager",
        "--max-num-seqs",
        8,
        "--enable-prompt-tokens-details",
    ]
    with serving(["vllm", "serve", SMOL, *options], tmp_path_factory.mktemp("vllm") / "log") as url:
        yield {"backend": "openai", "model": SMOL, "base_url": f"{url}/v1"}


def test_a_served_sweep_is_probed_on_the_servers_own_tokens(entry, tmp_path):
    trials = attnprobe.run(small(score_first=8), entry, out=tmp_path, probe=8, progress=False)
    assert stored_tables(tmp_path).meta.window == 2048
    assert trials["cached_tokens"].max() >= 256
    assert trials["probe_agreement"].mean() >= 0.9
    assert trials["attention_mass"].count() == 6
    for trial_id in trials["trial_id"]:
        trial = shown(tmp_path, trial_id)
        response = json.loads(trial["raw_response"])
        assert response["prompt_token_ids"] == trial["token_ids"]
        assert response["choices"][0]["token_ids"] == trial["reply_token_ids"]
    report([tmp_path])
    assert (tmp_path / "figures/door.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("role", ["history", "tool"])
def test_its_tokens_equal_ours_in_the_other_roles(entry, role):
    trials = attnprobe.run(small(role=role, depths="50%", max_tokens=2, score_first=2), entry, progress=False)
    assert set(trials["status"]) == {"ok"}
    assert trials["server_prompt_tokens"].equals(trials["prompt_tokens"])


def test_a_prefill_has_the_servers_own_tokens_and_a_plain_client_gets_the_same(entry, tmp_path):
    prefill = "Ahoy! It"  # After "Ahoy!" alone, this model ends its reply.
    suite = suite_of(lengths=[200], repeats=1, controls=False, fixes=[{"rule": "format", "prefill": prefill}])
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    trials = attnprobe.run(
        tmp_path / "suite.yaml", {**entry, "concurrency": 1}, out=tmp_path / "run", progress=False
    )
    (trial_id,) = trials.query("arm == 'sweep'")["trial_id"]
    trial = shown(tmp_path / "run", trial_id)
    assert json.loads(trial["raw_response"])["prompt_token_ids"] == trial["token_ids"]
    assert raw_tokenizer().decode(trial["token_ids"]).endswith(f"assistant\n{prefill}")

    response = attnprobe.load_fix(tmp_path / "suite.yaml").complete(
        openai.OpenAI(base_url=entry["base_url"], api_key="none").chat.completions.create,
        model=SMOL,
        messages=trial["messages"],
        max_tokens=suite["max_tokens"],
        temperature=0,
        extra_body={"return_token_ids": True},
    )
    assert response.prompt_token_ids == trial["token_ids"]
    # The second request finds its prompt cached, which in 16 bits may change a later token of the reply.
    for reply in (trial["response"], response.choices[0].message.content):
        assert reply.startswith(prefill) and reply.count(prefill) == 1 and reply != prefill


def test_a_self_report_is_constrained(entry):
    suite = small({"questions": "The code?"}, lengths=200, depths="50%", self_report={"max_tokens": 256})
    assert set(attnprobe.run(suite, entry, progress=False)["self_status"]) <= {"ok", "unsure"}


def test_another_template_is_refused_at_the_start(entry, tmp_path):
    (tmp_path / "template.jinja").write_text(raw_tokenizer().chat_template.replace("assistant\n", "user\n"))
    with pytest.raises(attnprobe.InputError, match="tokenizes this prompt differently"):
        attnprobe.run(small(), {**entry, "chat_template": str(tmp_path / "template.jinja")}, out=tmp_path)
    assert stored_tables(tmp_path).trials.empty


def test_a_prompt_past_its_window_is_an_overflow(entry):
    suite = small(lengths=3000, depths="50%", max_tokens=2, score_first=2)
    trials = attnprobe.run(suite, {**entry, "context_window": 8192}, progress=False)
    assert trials["status"].tolist() == ["ok"] * 2 + ["context_overflow"] * 4
