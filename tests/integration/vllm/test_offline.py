"""vLLM's real offline engine, with transformers as the reference."""

import json

import psutil
import pytest
import yaml

import attnprobe
from tests.support import commands
from tests.support.real_tokenizers import SMOL, raw_tokenizer
from tests.support.sweeps import shown, small, stored_tables, suite_data
from tests.support.tiny_models import build

LOAD = {"enforce_eager": True, "max_num_seqs": 8}
TOPICS = ("the sky", "bread", "lighthouses", "bees", "canal locks", "railways", "apple trees", "libraries")


def test_a_sweep_reuses_its_prefixes_and_is_probed(tmp_path):
    rule = {"questions": [f"Tell me about {topic}." for topic in TOPICS]}
    suite = suite_data(
        rule, lengths=2000, depths=["0%", "25%", "50%", "75%", "95%"], repeats=1, score_first=8
    )
    entry = {"backend": "vllm", "model": SMOL, "load": LOAD}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": {"smol": entry}}))
    ran = commands.attnprobe("run", "suite.yaml", "-m", "smol", "--out", "run", "--probe", 14, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout == commands.attnprobe("report", tmp_path / "run").stdout

    swept = stored_tables(tmp_path / "run").trials.query("arm == 'sweep'")
    assert len(swept) == 40
    assert swept["cached_tokens"].sum() >= 0.85 * swept["prompt_tokens"].sum()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["probe"]["same_tokens"] >= 0.9 * summary["probe"]["tokens"] > 0
    cells = [cell for cell in summary["rules"][0]["cells"] if cell["arm"] == "sweep"]
    assert [(cell["n"], cell["attention_n"]) for cell in cells] == [(8, 2)] * 5
    assert (tmp_path / "run/figures/door.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random model, on which a setting that vLLM ignored would change every reply."""
    folder = tmp_path_factory.mktemp("tiny")
    shape = {"vocab_size": len(raw_tokenizer()), "hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
    build("llama", **shape, initializer_range=0.1).save_pretrained(folder / "model")
    build("peft", **shape).save_pretrained(folder / "adapter")
    raw_tokenizer().save_pretrained(folder / "model")
    return folder


def run(suite, entry, backend="vllm", **options):
    load = {**(LOAD if backend == "vllm" else {}), **entry.get("load", {})}
    return attnprobe.run(suite, {**entry, "backend": backend, "load": load}, progress=False, **options)


def test_rope_and_stop_strings_give_transformers_replies(tiny, tmp_path):
    plain, suite = {"model": str(tiny / "model"), "stop": ["ing"]}, small(max_tokens=16)
    entry = {**plain, "rope": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}}
    trials, expected = (
        run(suite, entry, out=tmp_path / "vllm"),
        run(suite, entry, "transformers", out=tmp_path / "hf"),
    )
    compared = ["case_id", "position", "response", "finish", "completion_tokens"]
    assert trials[compared].equals(expected[compared])
    assert set(trials["finish"]) == {"stop", "length"}
    assert not trials["response"].equals(run(suite, plain, "transformers")["response"])
    for ours, theirs in zip(trials["trial_id"], expected["trial_id"], strict=True):
        assert shown(tmp_path / "vllm", ours)["token_ids"] == shown(tmp_path / "hf", theirs)["token_ids"]


def test_an_adapter_is_applied(tiny):
    plain = {"model": str(tiny / "model"), "load": {"dtype": "bfloat16"}}
    first_tokens = small(max_tokens=1, repeats=4)
    trials = run(first_tokens, {**plain, "adapter": str(tiny / "adapter")}, probe=100)
    without = run(first_tokens, plain, "transformers")
    assert trials["probe_agreement"].mean() > 0.75
    assert (trials["response"] == without["response"]).mean() < 0.5


def test_seeds_self_reports_and_a_judge_on_a_second_engine(tmp_path):
    entry = {"backend": "vllm", "model": SMOL, "load": LOAD}
    settings = {"sampling": {"temperature": 1}, "samples": 2, "self_report": {"max_tokens": 256}}
    suite = small({"questions": "The code?"}, lengths=200, depths="50%", **settings)
    before = set(psutil.Process().children())
    trials = run(suite, entry, judge={**entry, "max_tokens": 256}, out=tmp_path)
    assert trials["response"].nunique() == len(trials) == 6
    assert {*trials["self_status"], *trials["judge_status"]} <= {"ok", "unsure", "truncated"}
    assert min(trials["self_detected"].count(), trials["judge_adhered"].count()) >= 4
    assert not [p for p in set(psutil.Process().children()) - before if "VLLM" in p.name()]
