"""A model's layers and heads, as a run's stored attention has them."""

from dataclasses import dataclass
from typing import Self

import pandas as pd

from attnprobe_harness.analysis.findings.split import Tensors
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.settings import Heads


@dataclass(frozen=True, slots=True)
class HeadGrid:
    layers: list[int]  # the model's numbers for those that attend
    heads: int

    @classmethod
    def of(cls, trials: pd.DataFrame, tensors: Tensors) -> Self:
        if (measured := trials.loc[trials["attention_mass"].notna(), "measurement_id"]).empty:
            raise InputError(
                "The run has no attention, so its heads are not known. `attnprobe probe` measures it."
            )
        held = tensors(measured.iloc[0])
        return cls(held["layers"].tolist(), held["prompt/rule"].shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layers), self.heads

    def indices(self, heads: Heads) -> Heads:
        """With each layer counted among those that attend, as in the tensors."""
        for layer, head in heads:
            if layer not in self.layers or not 0 <= head < self.heads:
                whole = self.layers == [*range(len(self.layers))]
                layers = f"0 to {self.layers[-1]}" if whole else ", ".join(map(str, self.layers))
                raise InputError(
                    f"There is no head ({layer}, {head}). The layers are {layers}, with heads 0 to {self.heads - 1}."
                )
        return tuple((self.layers.index(layer), head) for layer, head in heads)
