from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Progress:
    unit: str = "trials"
    total: int = 0
    done: int = 0
    generated: int = 0  # replies that the swept model wrote in this call
    work_left: float = 0  # in tokens, since one trial may cost a thousand times another
    work_done: float = 0
    computed: int = 0  # tokens, by a local engine
    listener: "Callable[[Progress], None]" = field(default=lambda _: None)

    def begin(self, unit: str, done: int, left: int, work: float) -> None:
        self.unit, self.done, self.total, self.work_left, self.work_done = unit, done, done + left, work, 0
        self.listener(self)

    def compute(self, tokens: int) -> None:
        self.computed += tokens
        self.listener(self)

    def advance(self, work: float = 1) -> None:
        self.done += 1
        self.work_left -= work
        self.work_done += work
        self.listener(self)
