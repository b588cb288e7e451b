"""How `plan` words a price and a cost."""

import pytest
import yaml

from tests.support.commands import command
from tests.support.sweeps import small


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({}, ["$0.75 in and $4.5 out for a million tokens, from genai-prices 0.", "with no cache hit"]),
        ({"price": {"input": 2, "output": 3}}, ["$2 in and $3 out for a million tokens, from the entry"]),
        ({"model": "mine"}, ["unknown: no price is listed"]),
    ],
)
def test_plan_says_where_its_price_comes_from(server, tmp_path, monkeypatch, settings, phrases):
    entry = server.entry(**{"model": "gpt-5.4-mini", **settings})
    monkeypatch.setenv("OPENAI_BASE_URL", entry.pop("base_url"))
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": {"m": entry}}))
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(small(lengths=2000)))
    printed = command("plan", tmp_path / "suite.yaml", "-m", "m", "--models", tmp_path / "models.yaml").stdout
    assert [phrase for phrase in phrases if phrase not in printed] == []
