"""Describes how a model writes a reply: how it is sampled, and the marks around its reasoning and its answer."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from attnprobe_harness.parsing.base import ConfigModel


@dataclass(frozen=True, slots=True)
class Marker:
    """A pair of strings that a model puts around its reasoning or around its answer."""

    around: Literal["reasoning", "answer"]
    opener: str  # It is empty if the model writes none.
    closer: str
    # If true, the opener is ordinary words, so it counts only at the very end of a prompt.
    opener_is_plain_words: bool = False
    may_be_requested: bool = False  # If true, a rule might ask for this tag, and its check must then see it.


MARKERS = (
    Marker("reasoning", "<think>", "</think>"),
    Marker("reasoning", "<thinking>", "</thinking>"),
    Marker("reasoning", "<thought>", "</thought>", may_be_requested=True),
    Marker("reasoning", "<seed:think>", "</seed:think>"),
    Marker("reasoning", "<mm:think>", "</mm:think>"),
    Marker("reasoning", "[THINK]", "[/THINK]"),
    Marker("reasoning", "◁think▷", "◁/think▷"),
    Marker("reasoning", "<|channel>", "<channel|>"),
    Marker("reasoning", "<|START_THINKING|>", "<|END_THINKING|>"),
    Marker("reasoning", "<|inner_prefix|>", "<|inner_suffix|>"),
    Marker("reasoning", "<|begin_of_thought|>", "<|end_of_thought|>"),
    Marker("reasoning", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", opener_is_plain_words=True),
    # These three are gpt-oss's. "…" stands for a header's few words. In the last, a server has dropped the
    # special tokens.
    Marker("reasoning", "<|channel|>", "<|channel|>final…<|message|>"),
    Marker("reasoning", "<|channel|>", "<|channel|>commentary<|message|>"),  # The user sees what follows.
    Marker("reasoning", "analysis", "assistantfinal", opener_is_plain_words=True),
    Marker("answer", "", "<|end|>"),
    Marker("answer", "", "<|return|>"),
    Marker("answer", "", "[END FINAL RESPONSE]"),
    Marker("answer", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    Marker("answer", "<|begin_of_solution|>", "<|end_of_solution|>"),
    Marker("answer", "<answer>", "</answer>", may_be_requested=True),
    Marker("answer", "<response>", "</response>", may_be_requested=True),
)


class Sampling(ConfigModel):
    """How replies are sampled. A setting that is left out is off, whatever the model's generation config says."""

    temperature: float | None = Field(default=None, ge=0)
    """The sampling temperature; without one, decoding is greedy."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample only from this many of the likeliest tokens."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """Leave out each token whose probability is under this share of the likeliest token's."""

    @property
    def greedy(self) -> bool:
        return not self.temperature

    def overridden_by(self, other: "Sampling") -> "Sampling":
        """Return these settings, overridden by those that are set in `other`."""
        return Sampling(**{**self.as_data(), **other.as_data()})
