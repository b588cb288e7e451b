"""The attention that a local engine records for one reply, and the columns drawn from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

PerSpan = dict[str, NDArray[np.float32]]


@dataclass(frozen=True, slots=True)
class Attention:
    layers: list[int]
    prompt: PerSpan  # [layers, heads] at the last prompt position
    visible: PerSpan  # [layers]: how many of the span's tokens that position can see
    reply: PerSpan  # [layers, heads], the mean over the reply's positions; empty if there were none
    answer: PerSpan  # [layers, heads] where the answer starts; empty unless the model reasoned first
    rows: PerSpan = field(default_factory=dict)  # [layers, heads, question rows], where they were traced

    def only(self, names: Mapping[str, str]) -> "Attention":
        """Of some of its spans. `names` maps the name that each is to have to the one that it has here."""
        groups = (self.prompt, self.visible, self.reply, self.answer)
        prompt, visible, reply, answer = ({new: g[old] for new, old in names.items() if g} for g in groups)
        return Attention(self.layers, prompt, visible, reply, answer, self.rows)

    def tensors(self) -> dict[str, NDArray[np.generic]]:
        groups = {name: getattr(self, name) for name in ("prompt", "visible", "reply", "answer", "rows")}
        named = {
            f"{group}/{span}": np.ascontiguousarray(values)
            for group, spans in groups.items()
            for span, values in spans.items()
        }
        return {"layers": np.array(self.layers, dtype=np.int32), **named}

    def summary(self) -> dict[str, float]:
        """Export columns. One that is left out is unknown."""
        means = {
            "attention_mass": self.prompt.get("rule"),
            "attention_mass_reply": self.reply.get("rule"),
            "attention_mass_answer": self.answer.get("rule"),
            **{f"{span}_mass": values for span, values in self.prompt.items() if span != "rule"},
        }
        columns = {
            name: float(values.mean(dtype=np.float64)) for name, values in means.items() if values is not None
        }
        if "rule" in self.visible:
            columns["rule_visible"] = float((self.visible["rule"] > 0).mean())
        if (lift := self.lift("rule", "filler")) is not None:
            columns["attention_lift"] = lift
        return columns

    def lift(self, span: str, reference: str, layer: int | None = None) -> float | None:
        """The ratio of their mass per token, in the layers that see both: a window's edge is not neglect."""
        if span not in self.prompt or reference not in self.prompt:
            return None
        seen = (self.visible[span] > 0) & (self.visible[reference] > 0)
        if layer is not None:
            seen &= np.array(self.layers) == layer
        if not self.prompt[reference][seen].any():
            return None
        ours, theirs = (
            self.prompt[name][seen].sum(dtype=np.float64) / self.visible[name][seen].sum()
            for name in (span, reference)
        )
        return float(ours / theirs)
