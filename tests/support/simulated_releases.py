"""Simulated releases: one real run's tables, with every verdict drawn again from a known adherence."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.special import ndtri

import attnprobe
from tests.support.chats import chat_of
from tests.support.simulated_runs import audited, run

WORKFLOW = {"max_dilution": 0.15, "max_cell": 0.5, "min_adherence": 0.8}


def starter_run(folder):
    """Return a run of the suite that `attnprobe init` writes, which is the one that the example workflow gates."""
    suite = yaml.safe_load((Path(attnprobe.__file__).parent / "data/suite.yaml").read_text())
    return run(
        folder, suite, lambda context, _: ("Ahoy! It is" if context.arm != "absent" else "It is at", "length")
    )


def logged_run(folder, first, count):
    """Return an audit of `count` conversations of three turns, in which no refund is given."""
    return audited(folder, [chat_of(first + number, 3) for number in range(count)])


def redrawn(tables, random, rate, lost_cell=None, shared=0.3):
    """Return the run with its verdicts drawn again at this rate.

    The replies on one filler in one cell have the share `shared` of their latent variance in common. `lost_cell`, if
    given, is the adherence at the longest length and depth 0.
    """
    trials = tables.trials
    cells = trials.groupby(["length", "depth", "repeat"], dropna=False).ngroup().to_numpy()
    requests = pd.factorize(trials["request_id"])[0]
    reply_noise = np.sqrt(1 - shared) * random.standard_normal(len(trials))[requests]
    # The baseline's repeats are one greedy prompt, and so have one verdict.
    contexts = np.where(trials["arm"] == "baseline", -1, cells)
    latent = reply_noise + np.sqrt(shared) * random.standard_normal(len(trials) + 1)[contexts]
    is_lost_cell = (
        ((trials["length"] == trials["length"].max()) & (trials["depth"] == 0)).fillna(False).to_numpy(bool)
    )
    obeys = latent < ndtri(np.where(is_lost_cell & (lost_cell is not None), lost_cell or 0, rate))
    return _with_verdicts(tables, trials["adhered"].mask(trials["arm"] != "absent", obeys), random)


def week_of(tables, random, broken):
    """Return the audit with each conversation breaking the rule, in one reply, with the chance `broken`."""
    trials = tables.trials
    picked = trials.groupby("repeat").sample(random_state=random).index
    return _with_verdicts(tables, ~trials.index.isin(picked[random.random(len(picked)) < broken]), random)


def _with_verdicts(tables, verdicts, random):
    """Return the run with these verdicts and new timestamps, so that the gate takes it for another run."""
    trials = tables.trials.assign(adhered=pd.array(verdicts, "boolean"), timestamp=str(random.random()))
    return replace(tables, trials=trials)
