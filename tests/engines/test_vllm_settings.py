"""What reaches vLLM, as far as it can be told without vLLM. tests/integration runs the engine."""

import numpy as np
import pytest

import attnprobe
from attnprobe import InputError
from attnprobe.api.sweep import prepare
from attnprobe.api.targets import find_target
from attnprobe.engines import vllm_engine, vllm_settings
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.prompts.prompt import Prompt
from tests.support.sweeps import small

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.fixture
def target(tiny_folder):
    return lambda **entry: find_target({"backend": "vllm", "model": str(tiny_folder), **entry}, None)


def test_without_vllm_a_plan_works_and_a_run_says_how_to_get_it(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_settings, "find_spec", lambda _: None)
    entry = {"backend": "vllm", "model": str(tiny_folder)}
    assert len([*prepare(small(), entry).plan.cases]) == 8
    with pytest.raises(InputError, match="pip install vllm"):
        attnprobe.run(small(), entry, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_vllms_spelling_of_rope_and_the_window_means_the_same(target):
    ours = target(rope=YARN, context_window="20k")
    theirs = target(load={"max_model_len": 20_000, "hf_overrides": {"rope_parameters": YARN}})
    assert (theirs.window, theirs.fingerprint) == (20_000, ours.fingerprint)
    arguments = theirs.backend._arguments
    assert arguments == ours.backend._arguments
    assert arguments["hf_overrides"]["rope_parameters"] == {**YARN, "rope_theta": 10_000}


def test_parallelism_keeps_stored_replies_and_quantisation_does_not(target):
    parallel = target(load={"tensor_parallel_size": 2, "pipeline_parallel_size": 2})
    assert parallel.backend._arguments["pipeline_parallel_size"] == 2
    assert parallel.fingerprint == target().fingerprint != target(load={"quantization": "fp8"}).fingerprint


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"load": {"tokenizer": "other"}}, "sets vLLM's tokenizer itself"),
        ({"load": {"max_model_len": 900}, "context_window": 800}, "Keep context_window"),
        ({"load": {"hf_overrides": {"text_config": {"rope_parameters": YARN}}}}, "go in rope:"),
        ({"context_window": 9000}, "beyond the 8,192 positions"),
    ],
)
def test_settings_that_would_part_placement_from_the_engine_are_refused(target, entry, message):
    with pytest.raises(InputError, match=message):
        target(**entry)


def test_a_batch_is_bounded_by_requests_and_by_unshared_tokens(monkeypatch):
    def asked(context, count):
        return [Request("", Prompt([], context, np.array([9]), None, {}, ""), 1, Sampling())] * count

    monkeypatch.setattr(vllm_engine, "BATCH_REQUESTS", 7)
    monkeypatch.setattr(vllm_engine, "BATCH_TOKENS", 150)
    prefix = np.arange(100)
    requests = [*asked(prefix, 2), *asked(prefix[:90], 2), *asked(prefix + 1, 2), *asked(prefix + 2, 9)]
    assert [len(batch) for batch in vllm_engine.batches(requests)] == [6, 7, 2]
