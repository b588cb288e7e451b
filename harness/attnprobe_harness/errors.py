import errno
from typing import Any

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class InputError(ValueError):
    """Something the user can mend. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def disk_full(path: object) -> InputError:
    return InputError(
        f"The disk is full, so {path or 'the output'} cannot be written. Nothing that was stored is lost: "
        "free some space, and run the same command again."
    )


class RunStopped(RuntimeError):
    """A run ended early, at a cost limit or a provider's refusal, and can be resumed."""

    trials: Any = None  # from `attnprobe.run`: the finished trials, as a DataFrame
