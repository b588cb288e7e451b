"""`load_fix`, which reads a fix for use in an application. It imports no torch."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite, load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.deployment.loaded_fix import LoadedFix
from attnprobe_harness.fixes.result import FIX_FILE, FIX_FOLDER, FIXED_SUITE_FILE


def load_fix(
    fix: str | os.PathLike[str],
    *,
    fallback: str | None = None,
    checks: Sequence[Callable[..., object]] = (),
    steered: bool = False,
) -> LoadedFix:
    """Read a fix, to apply it to your own requests. No code in its folder is run.

    Args:
        fix: The folder RUN/fix that `attnprobe fix` wrote, wherever it is now, or a suite file with `fixes`.
        fallback: The reply's text where the last retry breaks the rule too. By default that raises an error.
        checks: The functions of any `python:` checks that a prefill or a retry needs, under the same names.
        steered: Whether you generate inside `attnprobe.steer`, which a fix that also steers attention needs.

    Returns:
        The fix, with the methods `apply`, `complete` and `acomplete`.

    Raises:
        InputError: There is no fix there, or it needs `checks` or `steered`.

    Example:
        >>> fix = attnprobe.load_fix("results/agent/fix")
        >>> response = fix.complete(client.chat.completions.create, model=name, messages=messages)
    """
    suite = load_suite(_find_suite_file(Path(fix)))
    if not suite.fixes:
        raise InputError(f"{fix} has no fixes. Name the folder that `attnprobe fix` wrote, RUN/fix.")
    if suite.is_steered and not steered:
        raise InputError(
            f"The fix in {fix} steers attention, which no message can do. Generate inside attnprobe.steer, "
            "and pass steered=True here for the rest of the fix."
        )
    return LoadedFix(_with_given_checks(suite, checks), fallback)


def _find_suite_file(path: Path) -> Path:
    if path.name == FIX_FILE:
        path = path.parent
    if path.is_file():
        return path
    # A run's folder comes first, since a suite.yaml beside its subfolder would be the user's own.
    for folder in (path / FIX_FOLDER, path):
        if (folder / FIXED_SUITE_FILE).is_file():
            return folder / FIXED_SUITE_FILE
        if (folder / FIX_FILE).is_file():
            raise InputError(
                f"{folder} has no fix to apply, since none was validated. Its {FIX_FILE} says why."
            )
    raise InputError(f"{path} has no fix. Name the folder that `attnprobe fix` wrote, RUN/fix.")


def _with_given_checks(suite: Suite, checks: Sequence[Callable[..., object]]) -> Suite:
    """Return the suite with the caller's functions in place of those that its file names, where a fix calls them."""
    functions = {function.__name__: function for function in checks}

    def with_functions(data: Any, rule_id: str) -> Any:
        if isinstance(data, list):
            return [with_functions(item, rule_id) for item in data]
        if not isinstance(data, dict):
            return data
        if "python" not in data:
            return {key: with_functions(value, rule_id) for key, value in data.items()}
        name = data["python"].rpartition(":")[2]
        if name not in functions:
            raise InputError(
                f"The fix checks {rule_id} with your function {name}, and code that a fix's folder names is never "
                f"run. Import it, and pass checks=[{name}]."
            )
        return data | {"python": functions[name]}

    rules = {rule.id: rule for rule in suite.rules}
    for entry in suite.fixes:
        if entry.retry or entry.prefill:
            data = rules[entry.rule].as_data()
            data.pop("recall", None)
            for key in data.keys() & ({"check", "applies", "when"} if entry.retry else {"when"}):
                data[key] = with_functions(data[key], entry.rule)
            rules[entry.rule] = Rule.model_validate(data)
    return suite.model_copy(update={"rules": tuple(rules.values())})
