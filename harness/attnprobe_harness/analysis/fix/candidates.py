"""The fixes to try on a rule, the likeliest first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.explain.explanation import Explanation
from attnprobe_harness.analysis.explain.heads import TOP_SHARE
from attnprobe_harness.analysis.findings.split import Tensors
from attnprobe_harness.analysis.fix.aims import Aim
from attnprobe_harness.spec.fixes import Fix, with_fix

Kind = Literal["place", "remind", "word", "steer"]
BIASES, HEAD_BIAS = (2.0, 4.0), 6.0
HEADING, EMPHASIS = "# The most important rule\n", "IMPORTANT: "
# What tends to answer each cause that `explain` finds. With none, distance is the better guess.
FIRST_FOR = {
    "crowding": ("steer", "word", "remind", "place"),
    "distance": ("place", "remind", "steer", "word"),
}


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    kind: Kind
    fix: Fix
    rewordings: tuple[Fix, ...] = ()  # These say how a whole system prompt words the rules that it changed.

    def added_to(self, fixes: Sequence[Fix]) -> tuple[Fix, ...]:
        return reduce(with_fix, (self.fix, *self.rewordings), tuple(fixes))

    @property
    def keeps_cache(self) -> bool:
        """A reminder moves on with each turn, so a provider reads the turn before it again."""
        return self.fix.remind is None


def file_candidate(name: str, text: str, wordings: Mapping[str, str]) -> Candidate:
    """Return the candidate for a whole system prompt. `wordings` are the rules that it rewords, by their ids."""
    rewordings = tuple(Fix(rule=rule_id, wording=wording) for rule_id, wording in wordings.items())
    return Candidate(f"try {name}", "word", Fix(system_prompt=text), rewordings)


def prompt_candidates(aim: Aim, wording: str, rewordings: Sequence[str]) -> Iterator[Candidate]:
    """`wording` is the rule's as it stands."""
    rule = aim.rule

    def changed(name: str, kind: Kind, **change: Any) -> Candidate:
        return Candidate(name, kind, Fix.model_validate({"rule": rule.id, **change}))

    for place in ("last", "first", "both"):
        yield changed(f"place {place}", "place", place=place)
    if (kept := aim.kept_up_to) and aim.cells[0].turn:
        yield changed(f"remind past turn {kept:,}", "remind", remind={"past_turn": kept})
    elif kept:
        yield changed(f"remind past {kept:,} tokens", "remind", remind={"past_tokens": kept})
    yield changed("remind", "remind", remind=True)
    yield changed("emphasis", "word", wording=EMPHASIS + wording)
    # A heading cannot go inside the list or the paragraph that a quote stands in.
    yield changed("heading", "word", wording=HEADING + wording, place="last" if rule.quote else None)
    for number, other in enumerate(rewordings, 1):
        yield changed(f"rewording {number}", "word", wording=other)


def steering_candidates(
    aim: Aim, explained: Explanation | None, heads: list[list[int]] | None
) -> Iterator[Candidate]:
    doses = [point for point in explained.dose_response if point.intervention == "dose"] if explained else []
    best = max(doses, key=lambda point: (point.adherence.value, -(point.bias or 0)), default=None)
    known = [best.bias] if best and best.bias and best.bias > 0 else []
    settings: dict[str, dict[str, Any]] = {"steer near": {"near": True}}
    settings |= {f"steer bias {bias:g}": {"bias": bias} for bias in (*known, *BIASES)}
    if heads := (explained and explained.design["heads"].get("top")) or heads:
        settings[f"steer bias {HEAD_BIAS:g} in {len(heads):,} heads"] = {"bias": HEAD_BIAS, "heads": heads}
    for name, steer in settings.items():
        yield Candidate(name, "steer", Fix.model_validate({"rule": aim.rule.id, "steer": steer}))


def reading_heads(short: pd.DataFrame, tensors: Tensors) -> list[list[int]] | None:
    """Those that attend to the rule most in the short prompt."""
    if (measured := short.loc[short["attention_mass"].notna(), "measurement_id"].unique()).size == 0:
        return None
    mass = np.mean([tensors(name)["prompt/rule"].astype(float) for name in measured], axis=0)
    top = np.argsort(-mass, axis=None, kind="stable")[: max(round(TOP_SHARE * mass.size), 1)]
    return sorted(np.transpose(np.unravel_index(top, mass.shape)).tolist())


def likeliest_first(candidates: Sequence[Candidate], explained: Explanation | None) -> list[Candidate]:
    order = FIRST_FOR.get(explained.cause.name if explained else "", FIRST_FOR["distance"])
    return sorted(candidates, key=lambda one: (not one.fix.system_prompt, order.index(one.kind)))
