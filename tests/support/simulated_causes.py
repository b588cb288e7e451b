"""A simulated model whose true cause of failure is known, and interventions whose outcomes are dictated."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from attnprobe_harness.explain.cell_choice import SELECTION_STRIDE
from attnprobe_harness.explain.effects import with_outcomes
from attnprobe_harness.scoring.outcome import obeyed as obeyed_replies
from attnprobe_harness.stats.paired import PairedOutcomes
from tests.support.sweeps import made_up_meta

LENGTHS = np.array([2000, 8000, 32000])
DEPTHS = np.array([0, 0.5, 1])
# This is the fall of log mass from the baseline, as [length, depth]. It grows with length, and most in the middle.
FALL = np.log(LENGTHS / 500)[:, None] * np.array([0.7, 0.8, 0.5])


@dataclass(frozen=True)
class World:
    """A trial obeys when its latent score is positive. That is about 90% with no filler, and 30% at worst."""

    mediated: float  # This share of length's harm passes through the rule's attention mass.
    repeats: int = 30
    questions: int = 4
    harm: float = 1.05
    filler_spread: float = 0.7

    def draw(self, seed):
        """Return each condition's outcomes, as [repeat, length, depth, question], and the fall of log mass."""
        random = np.random.default_rng(seed)
        shape, by_repeat = (self.repeats, *FALL.shape, self.questions), (self.repeats, 1, 1, 1)
        fall = FALL[..., None] + random.normal(0, 0.3, by_repeat) + random.normal(0, 0.3, shape)
        # A prompt's own luck stays with it under every intervention, and each intervention adds its own.
        asked = 2.3 + np.linspace(-0.5, 0.5, self.questions) * (self.questions > 1)
        asked = asked + random.logistic(size=(self.repeats, 1, 1, self.questions))
        long = asked + random.normal(0, self.filler_spread, by_repeat) + random.normal(0, 1, shape)
        by_mass = self.harm * self.mediated * fall
        by_length = self.harm * (1 - self.mediated) * FALL[..., None]
        scores = {
            "baseline": np.broadcast_to(asked, shape),
            "unbiased": long - by_mass - by_length,
            "restore": long - by_length + random.normal(0, 1, shape),
            "placebo": long - by_mass - by_length + random.normal(0, 1, shape),
            "starved": asked - by_mass + random.normal(0, 1, shape),
        }
        return {name: score > 0 for name, score in scores.items()}, fall

    def layout(self):
        """Return the sweep's table without its verdicts, which `sweep` fills in."""
        grid = np.meshgrid(range(self.repeats), LENGTHS, DEPTHS, range(self.questions), indexing="ij")
        cells = pd.DataFrame(
            dict(zip(["repeat", "length", "depth", "question"], map(np.ravel, grid), strict=True))
        )
        bare = cells.drop_duplicates(["repeat", "question"])[["repeat", "question"]].assign(arm="baseline")
        table = pd.concat([cells.assign(arm="sweep", noise_density=0.0), bare], ignore_index=True)
        table = table.assign(grid_turn=None, conversation_id=None)
        return table.assign(
            question=table["question"].astype(str), canary="KV4821", payload_id=None, sample=0
        )

    def sweep(self, layout, outcomes):
        adhered = np.concatenate([outcomes["unbiased"].ravel(), outcomes["baseline"][:, 0, 0].ravel()])
        return layout.assign(adhered=pd.array(adhered, dtype="boolean"))

    def pairs(self, outcomes, cells):
        """Return the paired outcomes of these cells, on the held-out repeats."""
        evaluated = np.flatnonzero(np.arange(self.repeats) % SELECTION_STRIDE)
        chosen = {name: values[evaluated][:, *indices(cells)] for name, values in outcomes.items()}
        fillers = np.repeat(evaluated, len(cells) * self.questions)
        return PairedOutcomes.of(
            {name: v.ravel() for name, v in {**chosen, "unstarved": chosen["baseline"]}.items()}, fillers
        )


def indices(cells):
    """Return the cells' indices into `LENGTHS`, and those into `DEPTHS`."""
    return [LENGTHS.tolist().index(c.length) for c in cells], [DEPTHS.tolist().index(c.depth) for c in cells]


# In these outcomes, restoring wins back all of the loss.
RESCUE = {"baseline": 10, "unbiased": 2, "restore": 10, "placebo": 2, "starve": 2}


def dictated_trials(degenerate=(), repeats=30, **obeyed):
    """Return a table of interventions. `obeyed` gives how many of each repeat's ten trials pass the check."""
    rows = [
        {
            "rule_id": "door",
            "arm": "intervention",
            "intervention": name,
            "source_trial_id": f"{repeat}/{trial}",
            "repeat": repeat,
            "rule_visible": 1,
            "finish": "stop",
            "bias": 5.0 if "dose" in name else None,
            "expect_probability": None,
            "attention_mass": 0.1,
            "adhered": trial < count,
            "degenerate": "loop" if name in degenerate else None,
        }
        for name, count in {**RESCUE, **obeyed}.items()
        for repeat in range(repeats)
        for trial in range(10)
    ]
    trials = pd.DataFrame(rows).astype({"adhered": "boolean"})
    usual = [("door", "loop")] if "baseline" in degenerate else []
    return with_outcomes(trials.assign(obeyed=obeyed_replies(trials, made_up_meta().suite, usual)), usual)
