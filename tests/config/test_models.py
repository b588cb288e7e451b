"""The entries of a models file."""

from pathlib import Path

import pytest

from attnprobe.api.catalog import find_entry
from attnprobe_harness.config.models import load_models
from attnprobe_harness.errors import InputError


def test_models_are_found_by_name_id_or_folder(tmp_path):
    shipped = Path(__file__).parents[2] / "models.yaml"
    assert load_models(shipped)["qwen3-8b"].chat_template_kwargs == {"enable_thinking": False}
    assert find_entry("smol-135m", shipped)[1].model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert find_entry("owner/name", shipped)[1].model == "owner/name"
    assert find_entry(tmp_path, shipped)[1].model == str(tmp_path.resolve())
    with pytest.raises(InputError, match="Did you mean smol-135m"):
        find_entry("smol135m", shipped)


def test_a_token_in_an_entry_is_refused_without_being_repeated():
    with pytest.raises(InputError, match="HF_TOKEN") as error:
        find_entry({"model": "a/b", "load": {"token": "hf_secret"}}, None)
    assert "hf_secret" not in str(error.value)


@pytest.mark.parametrize(
    "entry",
    [
        {"api_key_env": "sk-live-0123456789"},
        {"api_key_env": ["sk-live-0123456789"]},
        {"api_key": "sk-live-0123456789"},
        {"params": {"api_key": "sk-live-0123456789"}},
        {"base_url": "http://me:sk-live-0123456789@127.0.0.1/v1"},
        {"base_url": "http://127.0.0.1/v1?key=sk-live-0123456789"},
    ],
)
def test_a_key_in_an_entry_is_refused_and_not_repeated(entry):
    with pytest.raises(InputError) as refusal:
        find_entry({"backend": "openai", "model": "m", **entry}, None)
    assert "0123456789" not in str(refusal.value)


@pytest.mark.parametrize(
    "entry", [{"base_url": "http://127.0.0.1/v1"}, {"backend": "openai", "adapter": "a/b"}]
)
def test_a_key_that_the_backend_would_ignore_is_refused(entry):
    with pytest.raises(InputError, match="would have no effect"):
        find_entry({"model": "m", **entry}, None)
