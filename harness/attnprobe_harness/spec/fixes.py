"""The schema of a suite's `fixes`: changes to the prompt, or to the attention, that every trial is run with."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from attnprobe_harness.schema.base import AnyCase, Spec, Text
from attnprobe_harness.schema.numbers import TokenCount, Whole

STEERED_ROWS = 32


class Remind(Spec):
    """With no threshold, always."""

    past_tokens: TokenCount | None = None
    past_turn: Annotated[Whole, Field(ge=1)] | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value
        if str(value).strip().lower() in ("true", "yes", "always"):
            return {}
        raise ValueError("should be always, {past_tokens: 8k} or {past_turn: 5}. For no reminder, remove it.")

    def is_due(self, tokens: int, turn: int) -> bool:
        return (not self.past_tokens or tokens > self.past_tokens) and turn > (self.past_turn or 0)


class Steer(Spec):
    """How the prompt's last `rows` tokens, and the reply, attend to the rule."""

    bias: float = Field(0, ge=0)
    heads: Annotated[tuple[tuple[NonNegativeInt, NonNegativeInt], ...], Field(min_length=1)] | None = None
    near: bool = False
    rows: Whole = Field(STEERED_ROWS, ge=1, le=1024)

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.bias or self.near):
            raise ValueError("needs a bias, such as {bias: 3}, or {near: true}.")
        return self


class Fix(Spec):
    system_prompt: Text | None = None
    rule: Text | None = None
    wording: Text | None = None
    place: Annotated[Literal["first", "last", "both"], AnyCase] | None = None
    remind: Remind | None = None
    steer: Steer | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        of_a_rule = self.wording or self.place or self.remind or self.steer
        if bool(self.rule) != bool(of_a_rule) or bool(self.rule) == bool(self.system_prompt):
            raise ValueError("should be system_prompt alone, or a rule with wording, place, remind or steer.")
        return self


def with_fix(fixes: Sequence[Fix], new: Fix) -> tuple[Fix, ...]:
    """A rule has one entry, so what `new` sets is added to the rule's earlier one."""
    earlier = next((fix.as_data() for fix in fixes if fix.rule == new.rule), {})
    return *(fix for fix in fixes if fix.rule != new.rule), Fix.model_validate(earlier | new.as_data())
