"""What a run records about itself, besides its trials."""

import glob
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, NotRequired, Self, TypedDict

from attnprobe_harness.backends.protocol import Target, Weights
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.numbers import DepthUnit
from attnprobe_harness.parsing.yaml_file import validate
from attnprobe_harness.store.known_tools import KnownTools, why_no_call


class JudgeMeta(TypedDict):
    name: str
    model_version: str
    entry: dict[str, Any]
    fingerprint: str


class RerunMeta(TypedDict):
    """The transformers model that `probe` or `explain` used."""

    described: str
    model_version: str
    provenance: dict[str, str]
    cautions: list[str]


class ProbeMeta(RerunMeta):
    recipe: str
    sample: int | None


class ExplainMeta(RerunMeta):
    """What `explain` chose for one rule."""

    sweep: str  # a stamp of the trials that it was chosen from
    expect: str | None
    trials: int
    cells: list[dict[str, Any]]
    heads: dict[str, Any]
    mass_by_layer: dict[str, Any] | None
    immovable: NotRequired[str | None]  # why the model's keys cannot be moved
    control: NotRequired[dict[str, Any] | None]  # the cell that holds, in which thinning is tried too


class ConversationsMeta(TypedDict):
    """What became of a suite's conversations."""

    turns: list[int]  # that have trials; of a band, its first. Empty where conversations are cut by length
    last_turn: int
    unreached: dict[str, list[int]]  # by rule: turns or lengths that the suite lists, and that have no trial
    skipped: int  # records of the logs that could not be read
    unfit: int  # points that --skip-unfit left out
    notes: list[str]
    logged_breaks: dict[str, list[int]]  # by rule: the history's replies that fail its check, and all checked
    # Format 2 may lack these.
    lacking_quote: NotRequired[
        dict[str, int]
    ]  # by rule, the conversations whose system prompt lacks its quote
    hidden_by_when: NotRequired[dict[str, int]]  # by prohibition, the replies left out that may break it
    usual_turns: NotRequired[int]  # the median over the conversations


@dataclass(frozen=True, kw_only=True)
class ModelMeta:
    model: str
    entry: ModelEntry
    model_version: str
    weights: Weights | None
    window: int
    tokenizer: str
    tokenizer_fingerprint: str
    vocabulary: str
    template_counted: bool
    provenance: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class RunMeta(ModelMeta):
    suite: Suite
    role: str
    depth_unit: DepthUnit
    lengths: list[int]
    depths: list[float | None]  # [None] where nothing moves
    fillers: list[int]  # for each repeat, the first one that read the same filler, or the same conversation
    replayed: ConversationsMeta | None
    not_applicable: dict[str, int]  # by rule, the trials of the sweep that it does not apply to
    tools: KnownTools
    adaptive: Literal["unfinished", "finished"] | None  # if so, a case with no trial is skipped, not missing
    sampled: bool  # whether its trials were picked for `compare` or `fix`, and make no grid
    idle: dict[str, str]  # by rule, why it has no trial
    # The sweep does not set those that have a default.
    run_id: str = ""
    shard: str | None = None
    judge: JudgeMeta | None = None
    probe: ProbeMeta | None = None
    explain: dict[str, ExplainMeta] | None = None  # by rule
    scoring_versions: dict[str, int] | None = None  # by rule, the SCORING_VERSION of its stored verdicts
    scorer: str = "check"  # whose verdict the tables hold as `adhered`

    @classmethod
    def read(cls, stored: Mapping[str, Any], source: str) -> Self:
        suite, entry = validate(stored["suite"], Suite, source), validate(stored["entry"], ModelEntry, source)
        # Format 1 lacks `fillers`. There, every repeat read a lone file from its start.
        lone = len(files := suite.filler.files) == 1 and not glob.has_magic(files[0])
        values = {"fillers": [0] * suite.repeats if lone else list(range(suite.repeats)), **stored}
        values = {
            "replayed": None,
            "not_applicable": {},
            "idle": {},
            "adaptive": None,
            "sampled": False,
            "tools": KnownTools(offered=[], called=None, obstacle=None),
            **values,
            "suite": suite,
            "entry": entry,
        }
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    def of_the_sweep(self) -> dict[str, object]:
        own = {field.name: getattr(self, field.name) for field in fields(self) if field.default is MISSING}
        return own | {"suite": self.suite.as_data(), "entry": self.entry.as_data()}

    @property
    def untestable(self) -> dict[str, str]:
        """By rule, why the run could not show it to be broken. Left unsaid, each would be a false all-clear."""
        reasons = {
            rule.id: why_no_call(rule, self.tools) for rule in self.suite.rules if rule.check.reads_calls
        }
        return {
            name: f"{name} tests tool calls, but {why}" for name, why in reasons.items() if why
        } | self.idle

    def require_grid(self) -> None:
        if self.sampled:
            raise InputError(
                "These trials were picked by `compare` or `fix`, and make no grid to map, gate or explain. "
                "`export` and `show` read them. For a grid, use `attnprobe run`."
            )

    @property
    def turns(self) -> list[int]:
        return self.replayed["turns"] if self.replayed else []

    @property
    def lengths_or_turns(self) -> list[int]:
        """The grid's turns, or else its lengths."""
        return self.lengths or self.turns

    @property
    def sampling(self) -> Sampling:
        return self.suite.sampling.overridden_by(self.entry.sampling)

    @property
    def max_tokens(self) -> int:
        return self.entry.max_tokens or self.suite.max_tokens

    @property
    def judge_name(self) -> str:
        """For a command that a message suggests."""
        return self.judge["name"] if self.judge else "MODEL"

    @property
    def shared_fillers(self) -> int:
        """How many repeats read the filler of an earlier one."""
        return len(self.fillers) - len(set(self.fillers))


def describe_model(target: Target) -> ModelMeta:
    return ModelMeta(
        model=target.name,
        entry=target.entry,
        model_version=target.version,
        weights=target.weights,
        window=target.window,
        tokenizer=target.tokenizer.name,
        tokenizer_fingerprint=target.tokenizer.fingerprint,
        vocabulary=target.tokenizer.vocabulary,
        template_counted=target.tokenizer.exact,
        provenance=dict(target.provenance),
    )
