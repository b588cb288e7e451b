"""The marks that models put around their reasoning and around their answer."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Marker:
    around: Literal["reasoning", "answer"]
    opener: str  # empty where the model writes none
    closer: str
    leading: bool = False  # the opener is ordinary words, so it counts only at the very end of a prompt
    askable: bool = False  # a rule might ask for this tag, and its check must then see it


MARKERS = (
    Marker("reasoning", "<think>", "</think>"),
    Marker("reasoning", "<thinking>", "</thinking>"),
    Marker("reasoning", "<thought>", "</thought>", askable=True),
    Marker("reasoning", "<seed:think>", "</seed:think>"),
    Marker("reasoning", "<mm:think>", "</mm:think>"),
    Marker("reasoning", "[THINK]", "[/THINK]"),
    Marker("reasoning", "◁think▷", "◁/think▷"),
    Marker("reasoning", "<|channel>", "<channel|>"),
    Marker("reasoning", "<|START_THINKING|>", "<|END_THINKING|>"),
    Marker("reasoning", "<|inner_prefix|>", "<|inner_suffix|>"),
    Marker("reasoning", "<|begin_of_thought|>", "<|end_of_thought|>"),
    Marker("reasoning", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", leading=True),
    # gpt-oss, and the same where a server has dropped its special tokens. "…" is a header's few words.
    Marker("reasoning", "<|channel|>", "<|channel|>final…<|message|>"),
    Marker("reasoning", "<|channel|>", "<|channel|>commentary<|message|>"),  # The user sees what follows.
    Marker("reasoning", "analysis", "assistantfinal", leading=True),
    Marker("answer", "", "<|end|>"),
    Marker("answer", "", "<|return|>"),
    Marker("answer", "", "[END FINAL RESPONSE]"),
    Marker("answer", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    Marker("answer", "<|begin_of_solution|>", "<|end_of_solution|>"),
    Marker("answer", "<answer>", "</answer>", askable=True),
    Marker("answer", "<response>", "</response>", askable=True),
)
