"""The schemas of the suite's keys for live conversations, in which the history holds the model's own replies."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from attnprobe_harness.parsing.base import ConfigModel, Text
from attnprobe_harness.parsing.functions import FunctionReference
from attnprobe_harness.parsing.numbers import TokenCount, WholeNumber

DEFAULT_MAX_STEPS = 10


class Compaction(ConfigModel):
    """What the application does to a long history before each request."""

    last: Annotated[WholeNumber, Field(ge=1)] | None = None
    """Keep at most this many of the last messages, in whole turns, beside the system prompt."""
    tokens: Annotated[TokenCount, Field(ge=1)] | None = None
    """Drop the oldest turns until the prompt has at most this many tokens."""
    python: FunctionReference | None = None
    """Your own function, as in app.py:compact, which takes the list of messages and returns the list to send."""

    @model_validator(mode="after")
    def _require_one_way(self) -> Self:
        if sum(way is not None for way in (self.last, self.tokens, self.python)) != 1:
            raise ValueError("should be one of {last: 8}, {tokens: 4k} and {python: app.py:compact}.")
        return self


class ToolResultsConfig(ConfigModel):
    """What answers a tool call that the logs hold no result for."""

    python: FunctionReference
    """Your own function, as in tools.py:answer, which takes the tool's name and arguments and returns its result."""


class SimulatedUser(ConfigModel):
    """Another model that plays the user, with the logged user's goal. Its name is a short form."""

    model: Text
    """The model's name in models.yaml."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value
