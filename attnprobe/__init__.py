"""Map where a model stops obeying a rule in a long prompt, with the attention on that rule beside it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnprobe import plot
    from attnprobe.api.functions import compare, explain, fix, load_attention, probe, report, run
    from attnprobe.api.instruments import heads, intervene, tokens
    from attnprobe.api.steering import steer
    from attnprobe.api.trial import TrialResult, run_trial
    from attnprobe.attention.errors import UnsupportedModelError
    from attnprobe.attention.probe import AttentionProbe
    from attnprobe.attention.spans import find_span
    from attnprobe.engines.weights.resident import keep_loaded
    from attnprobe_harness.errors import InputError, RunStopped

__all__ = [
    "AttentionProbe",
    "InputError",
    "RunStopped",
    "TrialResult",
    "UnsupportedModelError",
    "compare",
    "explain",
    "find_span",
    "fix",
    "heads",
    "intervene",
    "keep_loaded",
    "load_attention",
    "plot",
    "probe",
    "report",
    "run",
    "run_trial",
    "steer",
    "tokens",
]

# Loaded on first use, so that the command line starts without torch or pandas.
_HOMES = {
    "attnprobe.api.functions": ("compare", "explain", "fix", "load_attention", "probe", "report", "run"),
    "attnprobe.api.instruments": ("heads", "intervene", "tokens"),
    "attnprobe.api.steering": ("steer",),
    "attnprobe.api.trial": ("TrialResult", "run_trial"),
    "attnprobe.attention.errors": ("UnsupportedModelError",),
    "attnprobe.attention.probe": ("AttentionProbe",),
    "attnprobe.attention.spans": ("find_span",),
    "attnprobe.engines.weights.resident": ("keep_loaded",),
    "attnprobe_harness.errors": ("InputError", "RunStopped"),
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("attnprobe.plot")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'attnprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
