"""`compare` says what it will cost before it spends, and what it has cost afterwards."""

import json
import re
from collections import Counter

import pytest
import yaml

from tests.support.commands import command
from tests.support.loopback import Says
from tests.support.providers import count_tokens
from tests.support.rival_models import SUITE


def test_a_dry_run_asks_nothing_and_gives_the_cost_that_the_ranking_then_shows(server, tmp_path):
    server.script = lambda call: Says("No.", prompt_tokens=count_tokens(call.text), completion_tokens=7)
    rates = {"cheap": 1000, "dear": 3000}
    entries = {
        name: server.entry(model=name, price={"input": rate, "output": 0}) for name, rate in rates.items()
    }
    entries["unpriced"] = server.entry(model="unpriced")
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": entries}))
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(SUITE))
    options = ["--suite", tmp_path / "suite.yaml", "--models", tmp_path / "models.yaml", "--budget", 1000]
    options += ["--out", tmp_path / "out", *(f"--model={name}" for name in entries)]

    lines = dict(
        line.split(maxsplit=1) for line in command("compare", *options, "--dry-run").stdout.splitlines()
    )
    assert (server.count, (tmp_path / "out").exists(), "$" in lines["unpriced"]) == (0, False, False)

    printed = command("compare", *options).stdout
    ranking = json.loads((tmp_path / "out" / "summary.json").read_text())["ranking"]
    costs = {ranked["model"]: ranked["cost"] for ranked in ranking}
    sent = Counter()
    for call in server.calls:
        sent[call.body["model"]] += count_tokens(call.text)
    assert costs["unpriced"] is None
    for name, rate in rates.items():
        assert costs[name] == pytest.approx(sent[name] * rate / 1e6)
        assert f"${costs[name]:.2f}" in printed
        assert float(re.search(r"\$([\d.]+)", lines[name])[1]) == pytest.approx(costs[name], rel=0.1)
        assert int(re.search(r"[\d,]+", lines[name])[0].replace(",", "")) == pytest.approx(
            sent[name], rel=0.1
        )
