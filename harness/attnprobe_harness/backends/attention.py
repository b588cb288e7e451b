"""The attention that a local engine records for one reply, and the columns drawn from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

PerSpan = dict[str, NDArray[np.float32]]  # Its keys are the names of spans, such as "rule" and "filler".


@dataclass(frozen=True, slots=True)
class Attention:
    """The attention mass on each span of one prompt. The field names are the prefixes of the stored tensors."""

    layers: list[int]
    prompt: PerSpan  # [layers, heads]: the mass at the last prompt position.
    visible: PerSpan  # [layers]: how many of the span's tokens that position can see.
    reply: PerSpan  # [layers, heads]: the mean over the reply's positions. It is empty if there were none.
    answer: PerSpan  # [layers, heads]: the mass where the answer starts. It is empty unless the model reasoned first.
    # [layers, heads, question rows]: the mass at each traced row.
    rows: PerSpan = field(default_factory=dict)

    def only(self, names: Mapping[str, str]) -> "Attention":
        """Return the attention on some of the spans. `names` maps the new name of each to its name here."""

        def select(spans: PerSpan) -> PerSpan:
            return {new: spans[old] for new, old in names.items()} if spans else {}

        return Attention(
            layers=self.layers,
            prompt=select(self.prompt),
            visible=select(self.visible),
            reply=select(self.reply),
            answer=select(self.answer),
            rows=self.rows,
        )

    def tensors(self) -> dict[str, NDArray[np.generic]]:
        """Return the arrays under the names that they are stored by, such as "prompt/rule"."""
        groups = {name: getattr(self, name) for name in ("prompt", "visible", "reply", "answer", "rows")}
        named = {
            f"{group}/{span}": np.ascontiguousarray(values)
            for group, spans in groups.items()
            for span, values in spans.items()
        }
        return {"layers": np.array(self.layers, dtype=np.int32), **named}

    def summary(self) -> dict[str, float]:
        """Return the export columns, which are means over layers and heads. An unknown one is left out."""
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
        """Return the span's mass per token divided by the reference span's, or None if that cannot be measured.

        Only the layers that see both spans count, since a span outside a sliding window is not being neglected.
        """
        if span not in self.prompt or reference not in self.prompt:
            return None
        counted_layers = (self.visible[span] > 0) & (self.visible[reference] > 0)
        if layer is not None:
            counted_layers &= np.array(self.layers) == layer
        if not self.prompt[reference][counted_layers].any():
            return None

        def mass_per_token(name: str) -> float:
            return (
                self.prompt[name][counted_layers].sum(dtype=np.float64)
                / self.visible[name][counted_layers].sum()
            )

        return float(mass_per_token(span) / mass_per_token(reference))
