"""fix.json: what `attnprobe fix` tried, and what it proved. Users' programs rely on these keys."""

import json
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from attnprobe_harness.errors import InputError
from attnprobe_harness.files import atomic_write

FIX_FOLDER, FIX_FILE, FIX_FORMAT = "fix", "fix.json", 1

Outcome = Literal["fixed", "improved", "no fix found", "nothing to fix", "unfinished"]
Fate = Literal["chosen", "not confirmed", "rejected", "dropped", "same prompts", "not tried"]
Aspect = Literal[
    "adherence",
    "short prompt",
    "counter-questions",
    "recall",
    "recital",
    "degenerate",
    "secret",
    "ordinary answers",
    "refusals",
    "occasions",
    "tool calls",
]


@dataclass(frozen=True, slots=True)
class Example:
    question: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class SideEffect:
    """Something that a fix must not make worse. The rates are those of the good outcome."""

    aspect: Aspect
    rule: str  # whose trials they are
    before: float
    after: float
    low: float | None  # of the change
    high: float | None
    pairs: int
    harmed: bool
    unscored: int = 0  # pairs with a verdict before and none after, which count as a fall
    example: Example | None = None  # of a pair that got worse


@dataclass(slots=True)
class Tried:
    rule: str
    candidate: str
    kind: str
    fix: dict[str, Any]  # as a suite has it
    added_tokens: int
    keeps_cache: bool
    fate: Fate = "not tried"
    reason: str = ""
    trials: int = 0
    adherence: float | None = None  # on the trials that chose, so the best are flattered
    unfixed: float | None = None  # the adherence on those same trials without it
    run: str | None = None  # the folder of those trials, within the fix's own
    harm: list[SideEffect] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class RuleFix:
    """The figures are from fresh trials, and are None where no fix was confirmed."""

    id: str
    outcome: Outcome
    candidate: str | None = None
    before: float | None = None
    after: float | None = None
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    added_tokens: int | None = None
    after_low: float | None = None
    after_high: float | None = None
    holds: bool | None = None  # None where the trials cannot tell
    reason: str = ""
    cells: list[dict[str, Any]] = field(default_factory=list)  # that the figures are of
    pairs: int = 0
    fillers: int = 0
    example: Example | None = None


@dataclass(frozen=True, slots=True)
class Steered:
    """All that `attnprobe.steer` needs."""

    rule: str
    wordings: list[str]
    settings: dict[str, Any]


@dataclass(frozen=True, slots=True)
class FixResult:
    rules: list[RuleFix]
    candidates: list[Tried]
    side_effects: list[SideEffect]  # of the prompt that was written
    fixes: list[dict[str, Any]]
    steering: list[Steered]
    prompt_diff: str
    notes: list[str]
    complete: bool
    model: str
    model_version: str
    sweep: str  # a stamp of the run's trials
    runs: dict[str, str] = field(default_factory=dict)  # the folders of the proof, before and after
    format: int = FIX_FORMAT

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    def of_rule(self, rule_id: str) -> RuleFix | None:
        return next((rule for rule in self.rules if rule.id == rule_id), None)


def write_fix(folder: Path, result: FixResult) -> None:
    with atomic_write(folder / FIX_FILE) as file:
        file.write(f"{json.dumps(result.as_data(), indent=1)}\n".encode())


def load_fix(path: Path) -> FixResult:
    try:
        result = TypeAdapter(FixResult).validate_python(json.loads(path.read_bytes()))
    except (ValidationError, ValueError):
        raise InputError(
            f"{path} is damaged, or from a later attnprobe. Run `attnprobe fix` again."
        ) from None
    if result.format > FIX_FORMAT:
        raise InputError(f"{path} is from a later attnprobe. Upgrade attnprobe.")
    return result


def read_fix(run: Path) -> FixResult | None:
    """The run itself stays readable whatever has become of its fix."""
    if not (path := run / FIX_FOLDER / FIX_FILE).is_file():
        return None
    try:
        return load_fix(path)
    except InputError as error:
        warnings.warn(str(error), stacklevel=2)
        return None
