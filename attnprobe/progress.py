"""Shows a sweep's progress on stderr: a bar in a terminal or a notebook, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from attnprobe_harness.runs.progress import Progress

LOG_SECONDS = 15


@contextmanager
def show_progress(progress: Progress, visible: bool) -> Iterator[None]:
    console = Console(stderr=True, quiet=not visible)
    live = console.is_terminal or console.is_jupyter
    columns = (bars.BarColumn(), bars.TextColumn("{task.description}"), bars.TimeElapsedColumn())
    eta, logged = _Eta(), -float("inf")
    with bars.Progress(*columns, console=console, disable=not (live and visible), transient=True) as bar:
        task = bar.add_task("", total=None)

        def update(state: Progress) -> None:
            nonlocal logged
            line = f"{state.done:,}/{state.total:,} {state.unit}{eta(state)}"
            bar.update(task, completed=state.done, total=state.total, description=line)
            if not live and time.monotonic() - logged >= LOG_SECONDS:
                logged = time.monotonic()
                console.print(line, highlight=False)

        progress.listener = update
        yield


class _Eta:
    """Timed from the first reply, so that loading the model is not taken for the pace of the sweep."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None

    def __call__(self, state: Progress) -> str:
        if not state.work_done:
            self._first = None
        elif self._first is None:
            self._first = (time.monotonic(), state.work_done)
        if self._first is None or state.work_done == self._first[1] or state.done == state.total:
            return ""
        pace = (time.monotonic() - self._first[0]) / (state.work_done - self._first[1])
        return f", ETA {timedelta(seconds=round(pace * state.work_left))}"
