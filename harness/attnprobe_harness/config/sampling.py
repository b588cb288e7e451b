from pydantic import Field

from attnprobe_harness.parsing.base import Spec


class Sampling(Spec):
    """A setting that is left out is off, whatever the model's own generation config says."""

    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=1)
    min_p: float | None = Field(default=None, ge=0, le=1)

    @property
    def greedy(self) -> bool:
        return not self.temperature

    def overridden_by(self, other: "Sampling") -> "Sampling":
        return Sampling(**{**self.as_data(), **other.as_data()})
