"""Runs the example notebook's cells in order, on the real model that it names."""

import json

import matplotlib as mpl

from tests.support.docs import ROOT


def test_the_notebook_finds_heads_that_the_rule_needs(tmp_path, monkeypatch):
    mpl.use("Agg")
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads((ROOT / "examples/heads.ipynb").read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    names["figure"].savefig("effects.png")
    effects = names["effects"].groupby("intervention")[["change", "mass"]].mean()
    print(names["effects"].to_string())
    assert (effects.loc["chosen_heads"] < effects.loc["random_heads"]).all()
