"""The fixes to try on a rule, the likeliest first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.findings.attention_split import AttentionLoader
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.explain.observed import TOP_HEADS_SHARE
from attnprobe_harness.fixes.entry import FixEntry, with_fix
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.kinds.base import Fix, SearchHints
from attnprobe_harness.fixes.kinds.system_prompt import ReplaceSystemPrompt


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    kind: type[Fix[Any]]
    fix: FixEntry
    rewordings: tuple[
        FixEntry, ...
    ] = ()  # These say how a whole system prompt words the rules that it changed.

    def added_to(self, fixes: Sequence[FixEntry]) -> tuple[FixEntry, ...]:
        return reduce(with_fix, (self.fix, *self.rewordings), tuple(fixes))

    @property
    def keeps_cache(self) -> bool:
        return all(fix.keeps_cache for fix in self.fix.fixes)


def file_candidate(name: str, text: str, wordings: Mapping[str, str]) -> Candidate:
    """Return the candidate for a whole system prompt. `wordings` are the rules that it rewords, by their ids."""
    rewordings = tuple(FixEntry(rule=rule_id, wording=wording) for rule_id, wording in wordings.items())
    return Candidate(f"try {name}", ReplaceSystemPrompt, FixEntry(system_prompt=text), rewordings)


def proposed_candidates(rule_id: str, hints: SearchHints) -> Iterator[Candidate]:
    """Yield the candidates that each kind of fix proposes for a lost rule."""
    for kind in FIXES.values():
        for name, keys in kind.propose(hints):
            yield Candidate(name, kind, FixEntry.model_validate({"rule": rule_id, **keys}))


def best_bias(explained: Explanation) -> float | None:
    """Return the bias under which the rule was obeyed most in `explain`, if that bias was positive."""
    doses = [point for point in explained.dose_response if point.intervention == "dose"]
    best = max(doses, key=lambda point: (point.adherence.value, -(point.bias or 0)), default=None)
    return best.bias if best and best.bias and best.bias > 0 else None


def reading_heads(short: pd.DataFrame, tensors: AttentionLoader) -> list[list[int]] | None:
    """Those that attend to the rule most in the short prompt."""
    if (measured := short.loc[short["attention_mass"].notna(), "measurement_id"].unique()).size == 0:
        return None
    mass = np.mean([tensors(name)["prompt/rule"].astype(float) for name in measured], axis=0)
    top = np.argsort(-mass, axis=None, kind="stable")[: max(round(TOP_HEADS_SHARE * mass.size), 1)]
    return sorted(np.transpose(np.unravel_index(top, mass.shape)).tolist())


def likeliest_first(candidates: Sequence[Candidate], explained: Explanation | None) -> list[Candidate]:
    """Return the candidates in the order that suits the cause. With no known cause, distance is the better guess."""
    cause = "crowding" if explained and explained.cause.name == "crowding" else "distance"
    return sorted(candidates, key=lambda candidate: candidate.kind.priority[cause])
