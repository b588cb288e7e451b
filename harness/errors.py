class InputError(ValueError):
    """Something the user can mend. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
