"""Turns the values that a user gives, on the command line or in Python, into the harness's own types.

`attnprobe --help` loads this module, so it imports nothing slow at the top.
"""

from collections.abc import Iterable, Sequence, Sized
from operator import index
from typing import TYPE_CHECKING, Any, SupportsInt

from attnprobe.attention.errors import UnsupportedModelError
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.settings import ExplainSettings, Heads

if TYPE_CHECKING:
    from attnprobe_harness.runs.budget import Budget

EXPLAIN_DEFAULTS = ExplainSettings()
# These errors mean that a user's arguments, files or model cannot be used, and not that the program has a bug.
BAD_INPUT_ERRORS = (InputError, UnsupportedModelError, OSError)


def model_argument(model: Any, tokenizer: Any) -> Any:
    """Join a public function's `model` and `tokenizer` into the one argument that `find_target` takes."""
    return model if tokenizer is None else (model, tokenizer)


def parse_list_option(text: str | None) -> list[str] | None:
    """Split an option such as "8k,32k" into its items. Return None if the option was not given."""
    from attnprobe_harness.parsing.numbers import split_list

    try:
        return split_list(text) if text else None
    except ValueError as error:
        raise InputError(str(error)) from None


def parse_share_option(text: str) -> float:
    """Return the share that "0.2" or "20%" stands for, or raise ValueError."""
    from attnprobe_harness.parsing.numbers import parse_share

    return parse_share(text)


def parse_tokens_option(value: int | str | None, option_name: str) -> int | None:
    """Return the number of tokens that a value such as "2m" stands for. An error names the option."""
    from attnprobe_harness.parsing.numbers import parse_token_option

    return parse_token_option(option_name, value)


def make_budget(max_cost: float | None = None, max_tokens: int | None = None) -> "Budget":
    """Return one call's limits on money and on prompt tokens. None means no limit."""
    from attnprobe_harness.runs.budget import Budget

    return Budget(max_cost, max_tokens)


def parse_explain_settings(
    rules: str | Sequence[str] | None = None,
    cells: int = EXPLAIN_DEFAULTS.cells,
    doses: Sequence[float] | None = None,
    heads: int | Sequence[Sequence[int]] | None = None,
) -> ExplainSettings:
    """Return the settings for these arguments of `attnprobe.explain`."""
    wanted_heads: int | Heads | None
    if heads is None:
        wanted_heads = None
    elif isinstance(heads, SupportsInt) and not isinstance(heads, Sized):  # A NumPy array has __int__ too.
        wanted_heads = int(heads)
    else:
        wanted_heads = parse_heads(heads)
    biases = {float(dose) for dose in (EXPLAIN_DEFAULTS.doses if doses is None else doses)}
    return ExplainSettings(
        rules=(rules,) if isinstance(rules, str) else tuple(rules or ()),
        cells=cells,
        doses=tuple(sorted(biases - {0.0})),  # The unbiased trial always runs, and is the dose of 0.
        heads=wanted_heads,
    )


def parse_heads(heads: Any) -> Heads:
    """Return sorted (layer, head) pairs, from a list of pairs, one pair, or a table with those two columns."""
    try:
        is_table = hasattr(heads, "columns")
        rows = list(heads[["layer", "head"]].to_numpy() if is_table else heads)
        pairs = rows if rows and isinstance(rows[0], Iterable) else [rows]
        return tuple(sorted({(index(layer), index(head)) for layer, head in pairs}))
    except (TypeError, ValueError, KeyError):
        raise InputError("heads should be pairs of a layer and a head, such as [(7, 3), (9, 0)].") from None
