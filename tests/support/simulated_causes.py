"""A simulated model whose true cause of failure is known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from attnprobe_harness.explain.choice import CHOOSING_STRIDE
from attnprobe_harness.stats.paired import Paired

LENGTHS = np.array([2000, 8000, 32000])
DEPTHS = np.array([0, 0.5, 1])
# The fall of log mass from the baseline, [length, depth]: with length, and most in the middle.
FALL = np.log(LENGTHS / 500)[:, None] * np.array([0.7, 0.8, 0.5])


@dataclass(frozen=True)
class World:
    """A trial obeys when its latent score is positive. That is about 90% with no filler, and 30% at worst."""

    mediated: float  # the share of length's harm that passes through the mass
    repeats: int = 30
    questions: int = 4
    harm: float = 1.05
    filler_spread: float = 0.7

    def draw(self, seed):
        """Outcomes by condition, [repeat, length, depth, question], and the fall of log mass."""
        random = np.random.default_rng(seed)
        shape, by_repeat = (self.repeats, *FALL.shape, self.questions), (self.repeats, 1, 1, 1)
        fall = FALL[..., None] + random.normal(0, 0.3, by_repeat) + random.normal(0, 0.3, shape)
        # A prompt's own luck stays with it under every intervention, and each intervention adds its own.
        asked = 2.3 + np.linspace(-0.5, 0.5, self.questions) * (self.questions > 1)
        asked = asked + random.logistic(size=(self.repeats, 1, 1, self.questions))
        long = asked + random.normal(0, self.filler_spread, by_repeat) + random.normal(0, 1, shape)
        by_mass, by_length = (
            self.harm * self.mediated * fall,
            self.harm * (1 - self.mediated) * FALL[..., None],
        )
        scores = {
            "baseline": np.broadcast_to(asked, shape),
            "unbiased": long - by_mass - by_length,
            "restore": long - by_length + random.normal(0, 1, shape),
            "placebo": long - by_mass - by_length + random.normal(0, 1, shape),
            "starved": asked - by_mass + random.normal(0, 1, shape),
        }
        return {name: score > 0 for name, score in scores.items()}, fall

    def layout(self):
        """The sweep's table, to be filled by `sweep`."""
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
        evaluated = np.flatnonzero(np.arange(self.repeats) % CHOOSING_STRIDE)
        chosen = {name: values[evaluated][:, *indices(cells)] for name, values in outcomes.items()}
        fillers = np.repeat(evaluated, len(cells) * self.questions)
        return Paired.of(
            {name: v.ravel() for name, v in {**chosen, "unstarved": chosen["baseline"]}.items()}, fillers
        )


def indices(cells):
    return [LENGTHS.tolist().index(c.length) for c in cells], [DEPTHS.tolist().index(c.depth) for c in cells]
