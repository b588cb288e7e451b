import pytest
import torch

from attnprobe.engines.passes import kv_cache, runners
from tests.support.tiny_models import DEVICE


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes 40 tokens cross the chunk boundaries that a long prompt crosses."""
    monkeypatch.setattr(runners, "PREFILL_CHUNK", {DEVICE: 11})
    monkeypatch.setattr(kv_cache, "REWIND_SLACK", 3)
    with torch.no_grad():
        yield
