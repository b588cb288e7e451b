import gc
import sqlite3
import ssl
from contextlib import suppress
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def _without_waiting_for_the_disk(*arguments, connect=sqlite3.connect, **settings):
    """Only a power cut could tell the difference."""
    database = connect(*arguments, **settings)
    with suppress(sqlite3.DatabaseError):  # a damaged file is for the test to find
        database.execute("PRAGMA synchronous = OFF")
    return database


@pytest.fixture(scope="session", autouse=True)
def _spare_repeated_work():
    """Each client would read the system's certificates again, and each collection walk all of torch."""
    from tests.support.real_tokenizers import placing_once, reading_once

    gc.freeze()
    with (
        patch("ssl.create_default_context", cache(ssl.create_default_context)),
        patch("attnprobe_harness.report.write.DPI", 50),
        patch("sqlite3.connect", _without_waiting_for_the_disk),
        patch("attnprobe.engines.local_model.load_tokenizer", reading_once),
        patch("attnprobe.engines.local_model.HuggingFaceTokenizer", placing_once),
    ):
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A small random Llama with SmolLM2's tokenizer, saved as users keep a model."""
    from tests.support.real_tokenizers import raw_tokenizer
    from tests.support.tiny_models import build

    folder = tmp_path_factory.mktemp("tiny")
    build("llama", vocab_size=len(raw_tokenizer())).save_pretrained(folder)
    raw_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def server():
    from tests.support.loopback import Loopback

    with Loopback() as running:
        yield running


@pytest.fixture(params=["openai", "anthropic"])
def backend(request):
    return request.param
