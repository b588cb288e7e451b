"""How often the weights are loaded, and when they are let go."""

import gc
import weakref

import pytest
from transformers import AutoModelForCausalLM

import attnprobe
from tests.support.planted import planted, planted_suite
from tests.support.sweeps import small


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each model that was loaded."""
    models, load = [], AutoModelForCausalLM.from_pretrained

    def watched(*arguments, **settings):
        model, report = load(*arguments, **settings)
        models.append(weakref.ref(model))
        return model, report

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", watched)
    return models


def alive(models):
    gc.collect()
    return [model() is not None for model in models]


@pytest.mark.slow
def test_a_run_that_sweeps_probes_and_explains_loads_its_weights_once(loads, tmp_path):
    for part in planted():
        part.save_pretrained(tmp_path / "weights")
    with attnprobe.keep_loaded():
        attnprobe.run(planted_suite(), tmp_path / "weights", out=tmp_path / "run", progress=False)
        assert attnprobe.probe(tmp_path / "run", progress=False)["probe_agreement"].min() == 1
        found = attnprobe.explain(tmp_path / "run", cells=1, doses=[], progress=False)
        assert (found["bird"]["verdict"], alive(loads)) == ("dilution", [True])
    assert alive(loads) == [False]


@pytest.mark.slow
def test_a_sweep_with_self_reports_of_their_own_loads_once_and_keeps_nothing(loads, tiny_folder):
    suite = small(self_report={"mode": "inline", "attempts": 1, "max_tokens": 2}, depths="0%", lengths=500)
    assert attnprobe.run(suite, tiny_folder, progress=False)["self_status"].notna().all()
    assert alive(loads) == [False]


@pytest.mark.slow
def test_other_weights_take_the_place_of_those_that_are_kept(loads, tiny_folder):
    entry, suite = {"model": str(tiny_folder)}, small(depths="0%", lengths=100)
    with attnprobe.keep_loaded():
        for changed in (
            {},
            {"rope": {"rope_type": "linear", "factor": 2.0}},
            {"load": {"dtype": "bfloat16"}},
        ):
            attnprobe.run(suite, entry | changed, progress=False)
        assert alive(loads) == [False, False, True]
