"""Mass and lift on the spans of one prompt: overall, by layer and along its length."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from attnprobe_harness.backends.attention import Attention
from attnprobe_harness.inspection.prompt import PART, QUOTE, REST, SINK, TEMPLATE
from attnprobe_harness.prompts.prompt import Prompt


@dataclass(frozen=True, slots=True)
class Region:
    name: str
    start: int
    stop: int
    tokens: int
    mass: float
    lift: float | None  # against the messages' text outside every quote
    mass_by_layer: list[float]
    lift_by_layer: list[float | None]
    visible_by_layer: list[int]


@dataclass(frozen=True, slots=True)
class AtTurn:
    """Each span, where one reply starts."""

    turn: int
    prompt_tokens: int
    mass: list[float]
    lift: list[float | None]

    @classmethod
    def of(cls, turn: int, found: "Inspection") -> "AtTurn":
        return cls(turn, found.prompt_tokens, [s.mass for s in found.spans], [s.lift for s in found.spans])


@dataclass(frozen=True, slots=True)
class Inspection:
    model_version: str
    dtype: str
    prompt_tokens: int
    layers: list[int]
    spans: list[Region]
    others: list[Region]
    parts: list[Region]
    by_turn: list[AtTurn] = field(default_factory=list)


def inspection_of(
    prompt: Prompt, attention: Attention, quotes: Sequence[str], model_version: str, dtype: str
) -> Inspection:
    def region(span: str, name: str) -> Region:
        ranges, mass = prompt.spans[span], attention.prompt[span].astype(float)
        return Region(
            name=name,
            start=ranges[0][0],
            stop=ranges[-1][1],
            tokens=sum(stop - start for start, stop in ranges),
            mass=float(mass.mean()),
            lift=attention.lift(span, REST),
            mass_by_layer=mass.mean(axis=1).tolist(),
            lift_by_layer=[attention.lift(span, REST, layer) for layer in attention.layers],
            visible_by_layer=attention.visible[span].astype(int).tolist(),
        )

    return Inspection(
        model_version,
        dtype,
        len(prompt),
        attention.layers,
        spans=[region(f"{QUOTE} {number}", quote) for number, quote in enumerate(quotes)],
        others=[region(span, span) for span in (REST, TEMPLATE, SINK) if span in prompt.spans],
        parts=[region(span, span) for span in prompt.spans if span.startswith(PART)],
    )
