"""What a served model costs."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from attnprobe_harness.parsing.base import OneOrMore, Spec, refuse_repeats
from attnprobe_harness.parsing.numbers import TokenCount

TIER_MARGIN = 1.05  # a provider may count a prompt just under a tier's start as just over it


class Rates(Spec):
    """For a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached_input: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)

    def charge(self, prompt: int, reply: int, cached: int = 0, written: int = 0) -> float:
        read = self.input if self.cached_input is None else self.cached_input
        write = self.input if self.cache_write is None else self.cache_write
        fresh = max(prompt - cached - written, 0)
        return (fresh * self.input + cached * read + written * write + reply * self.output) / 1e6


class Tier(Rates):
    """The rates of a whole request whose prompt has more than `above` tokens."""

    above: TokenCount


class Price(Rates):
    tiers: Annotated[tuple[Tier, ...], OneOrMore] | None = None

    @model_validator(mode="after")
    def _tiers_are_whole(self) -> Self:
        refuse_repeats((tier.above for tier in self.tiers or ()), "the tier above")
        for tier in self.tiers or ():
            if self.cache_write is not None and tier.cache_write is None:
                raise ValueError(f"the tier above {tier.above:,} tokens needs a cache_write of its own.")
        return self

    def of(self, prompt: int, reply: int, cached: int = 0, written: int = 0) -> float:
        """Of one request. `cached` and `written` are among the `prompt` tokens."""
        return self._reached_by(prompt)[-1].charge(prompt, reply, cached, written)

    def at_most(self, prompt: int, reply: int) -> float:
        return max(
            rates.charge(prompt, reply, written=written)
            for rates in self._reached_by(prompt * TIER_MARGIN)
            for written in (0, prompt)
        )

    def _reached_by(self, prompt: float) -> list[Rates]:
        tiers = sorted(self.tiers or (), key=lambda tier: tier.above)
        return [self, *(tier for tier in tiers if prompt > tier.above)]
