"""How often the gate passes good models and bad ones, on the example workflow's suite and on two weeks of logs."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import Figure

sys.path.append(str(Path(__file__).parents[2]))
DRAWS = 400


def _row(name: str, code_of: Callable[[np.random.Generator], int], **target: float) -> Figure:
    random = np.random.default_rng(0)
    codes = Counter(code_of(random) for _ in range(DRAWS))
    others = f"fails {codes[1] / DRAWS:.1%}, undecided {codes[3] / DRAWS:.1%}"
    return Figure(f"{name} ({others}): passes", 100 * codes[0] / DRAWS, "%", **target)


def measure() -> Iterator[Figure]:
    from tests.support.simulated_releases import WORKFLOW, logged_run, redrawn, starter_run, week_of
    from tests.support.simulated_runs import exit_code

    warnings.simplefilter("ignore")
    with TemporaryDirectory() as folder:
        starter = starter_run(Path(folder, "starter"))
        last_week, this_week = (logged_run(Path(folder, str(first)), first, 100) for first in (0, 100))

    def release(
        rate: float, lost: float | None, limits: dict[str, float], before: float | None = None
    ) -> Callable[..., int]:
        def code_of(random: np.random.Generator) -> int:
            baseline = before and redrawn(starter, random, before)
            return exit_code(redrawn(starter, random, rate, lost), baseline, **limits)

        return code_of

    def weeks(before: float, after: float) -> Callable[..., int]:
        return lambda random: exit_code(week_of(this_week, random, after), week_of(last_week, random, before))

    for rate, target in (
        (0.99, {"at_least": 95}),
        (0.97, {"at_least": 95}),
        (0.95, {}),
        (0.9, {}),
        (0.7, {"at_most": 5}),
    ):
        yield _row(f"{rate:.0%}, the workflow's thresholds", release(rate, None, WORKFLOW), **target)
        yield _row(
            f"{rate:.0%}, those and a baseline", release(rate, None, WORKFLOW, max(rate, 0.9)), **target
        )
        yield _row(f"{rate:.0%}, no options", release(rate, None, {}), **target)
    yield _row("99% but one cell at 30%, the workflow's thresholds", release(0.99, 0.3, WORKFLOW), at_most=5)
    yield _row("99% but one cell at 30%, those and a baseline", release(0.99, 0.3, WORKFLOW, 0.99), at_most=5)
    yield _row("99% but one cell at 30%, no options", release(0.99, 0.3, {}), at_most=5)
    yield _row("two weeks, broken in 28% of conversations in both", weeks(0.28, 0.28), at_least=90)
    yield _row("two weeks, 28% and then 50%", weeks(0.28, 0.5), at_most=5)
