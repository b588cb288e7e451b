"""Shows a sweep's progress on stderr: a bar in a terminal or a notebook, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.runs.progress import Progress

LOG_SECONDS = 15
TELLING_SHARE, TELLING_SECONDS = 0.15, 300  # of a job, before its pace says when it will end


@contextmanager
def executing(budget: Budget, visible: bool, progress: Progress | None = None) -> Iterator[Executor]:
    """Open an executor whose progress is shown if `visible`."""
    progress = progress or Progress()
    with show_progress(progress, visible), Executor(budget, progress) as executor:
        yield executor


@contextmanager
def show_progress(progress: Progress, visible: bool) -> Iterator[None]:
    console = Console(stderr=True, quiet=not visible)
    live = console.is_terminal or console.is_jupyter
    columns = (
        bars.SpinnerColumn(),
        bars.BarColumn(20),
        bars.TextColumn("{task.description}"),
        bars.TimeElapsedColumn(),
    )
    eta, logged = _Eta(), -float("inf")
    with bars.Progress(*columns, console=console, disable=not (live and visible), transient=True) as bar:
        task = bar.add_task("", total=None)

        def update(state: Progress) -> None:
            nonlocal logged
            computed = f", {state.computed:,} tokens computed" if state.computed else ""
            line = f"{state.done:,}/{state.total:,} {state.unit}{computed}{eta(state)}"
            bar.update(task, completed=state.done, total=state.total, description=line)
            if not live and time.monotonic() - logged >= LOG_SECONDS:
                logged = time.monotonic()
                console.print(line, highlight=False)

        progress.listener = update
        yield


class _Eta:
    """Timed from the first work, so that loading the model is not taken for the pace of the job."""

    def __init__(self) -> None:
        self._began: tuple[float, float] | None = None  # and the work that was done by then
        self._computed = 0

    def __call__(self, state: Progress) -> str:
        computing, self._computed = state.computed > self._computed, state.computed
        if not (state.work_done or computing):  # a new job
            self._began = None
        elif self._began is None:
            self._began = (time.monotonic(), state.work_done)
        if self._began is None or state.done == state.total:
            return ""
        seconds, done = time.monotonic() - self._began[0], state.work_done - self._began[1]
        # Replies come in bursts, and the first are not typical.
        if not done or (done < TELLING_SHARE * (done + state.work_left) and seconds < TELLING_SECONDS):
            return ""
        return f", ETA {timedelta(seconds=round(seconds / done * state.work_left))}"
