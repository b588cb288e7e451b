"""Counts how far a command has got, for a progress bar to show."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Progress:
    """The counts of the stage that is running. `listener` is called after every change."""

    unit: str = "trials"  # This names what `total` and `done` count.
    total: int = 0
    done: int = 0
    generated: int = 0  # This counts the replies that the swept model wrote in this call.
    # Work is measured in tokens, since one trial may cost a thousand times another.
    work_left: float = 0
    work_done: float = 0
    computed_tokens: int = 0  # This counts the tokens that a local engine has computed.
    listener: "Callable[[Progress], None]" = field(default=lambda _: None)

    def begin(self, unit: str, done: int, left: int, work: float) -> None:
        """Start a stage with `done` items finished by an earlier command, and `left` items that take `work`."""
        self.unit = unit
        self.done = done
        self.total = done + left
        self.work_left = work
        self.work_done = 0
        self.listener(self)

    def add_computed_tokens(self, tokens: int) -> None:
        """Count the tokens of one forward pass, which shows activity between replies that are far apart."""
        self.computed_tokens += tokens
        self.listener(self)

    def advance(self, work: float = 1) -> None:
        """Count one finished item, which took that much work."""
        self.done += 1
        self.work_left -= work
        self.work_done += work
        self.listener(self)
