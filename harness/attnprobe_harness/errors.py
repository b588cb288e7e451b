"""The two errors that attnprobe raises on purpose, and helpers that word them."""

import errno
from typing import Any

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class InputError(ValueError):
    """A problem that the user can correct, such as a mistake in a suite or a missing API key.

    Attributes:
        args: Its first item is the message, which names the cause and how to correct it.

    Example:
        >>> try:
        ...     attnprobe.run("suite.yaml", "my-model")
        ... except attnprobe.InputError as error:
        ...     print(error)
    """


class RunStopped(RuntimeError):
    """A run ended early, for example at its cost limit or in a provider's outage.

    Every reply so far is stored in the run folder, so the same call with the same `out` resumes the run.

    Attributes:
        trials: The finished trials as a DataFrame if `attnprobe.run` raised the error, and otherwise None.

    Example:
        >>> try:
        ...     trials = attnprobe.run("suite.yaml", "my-model", out="runs/first", max_cost=5)
        ... except attnprobe.RunStopped as stopped:
        ...     trials = stopped.trials
    """

    trials: Any = None


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, which is short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def disk_full(path: object) -> InputError:
    """Return the error to raise when `path` cannot be written because the disk is full."""
    return InputError(
        f"The disk is full, so {path or 'the output'} cannot be written. Nothing that was stored is lost: "
        "free some space, and run the same command again."
    )


class RetriesExhausted(RuntimeError):
    """A fix's last retry broke a rule too. The reply is left out, since it may hold what the rule forbids."""

    def __init__(self, rule_ids: list[str], retries: int) -> None:
        super().__init__(rule_ids, retries)
        self.rule_ids = rule_ids
        self.retries = retries

    def __str__(self) -> str:
        return f"No reply was shown to keep {' and '.join(self.rule_ids)}, in {self.retries + 1} requests."
