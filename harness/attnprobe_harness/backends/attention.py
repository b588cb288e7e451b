"""The attention that a local model paid to each part of one prompt, and the export columns computed from it.

A span is a named set of prompt tokens, such as "rule" (the instruction under test) or "filler" (the padding).
A span's mass is the sum of one query position's attention weights over those tokens, from 0 to 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

PerSpan = dict[str, NDArray[np.float32]]  # This maps a span's name to an array for that span.


@dataclass(frozen=True, slots=True)
class Attention:
    """The mass on each span of one prompt, from several query positions. The field names are stored keys."""

    layers: list[int]  # This has the model's layer number for each index of the arrays' `layers` axis.
    prompt: PerSpan  # [layers, heads]: the mass from the prompt's last token.
    visible: PerSpan  # [layers]: how many of the span's tokens are in that token's attention window.
    reply: PerSpan  # [layers, heads]: the mean mass from the reply's tokens. A one-token reply has none.
    answer: PerSpan  # [layers, heads]: the mass where reasoning gives way to the answer. It is empty without reasoning.
    # [layers, heads, rows]: the rule's mass from each of the prompt's last tokens, if `Intervention.traced` is set.
    rows: PerSpan = field(default_factory=dict)

    def only(self, names: Mapping[str, str]) -> "Attention":
        """Return a copy with only the spans in `names`, which maps each new name to the old one. `rows` is kept."""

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
        """Return the arrays to save in a safetensors file, keyed by field and span, such as "prompt/rule"."""
        groups = {name: getattr(self, name) for name in ("prompt", "visible", "reply", "answer", "rows")}
        named = {
            f"{group}/{span}": np.ascontiguousarray(values)
            for group, spans in groups.items()
            for span, values in spans.items()
        }
        return {"layers": np.array(self.layers, dtype=np.int32), **named}

    def summary(self) -> dict[str, float]:
        """Return export columns such as `attention_mass`, averaged over layers and heads. Omit unmeasured ones."""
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
        """Return the mass per token of `span` divided by that of the span `reference`, or None if it is undefined.

        A lift of 2 means twice the attention per token, from the prompt's last token. `layer` selects one layer.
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
