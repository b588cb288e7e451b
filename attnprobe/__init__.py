"""Map where a model stops obeying a rule in a long prompt, with the attention on that rule beside it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnprobe.api.functions import explain, load_attention, probe, report, run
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
    "explain",
    "find_span",
    "keep_loaded",
    "load_attention",
    "probe",
    "report",
    "run",
    "run_trial",
]

# Loaded on first use, so that the command line starts without torch or pandas.
_HOMES = {
    "AttentionProbe": "attnprobe.attention.probe",
    "InputError": "attnprobe_harness.errors",
    "RunStopped": "attnprobe_harness.errors",
    "TrialResult": "attnprobe.api.trial",
    "UnsupportedModelError": "attnprobe.attention.errors",
    "explain": "attnprobe.api.functions",
    "find_span": "attnprobe.attention.spans",
    "keep_loaded": "attnprobe.engines.weights.resident",
    "load_attention": "attnprobe.api.functions",
    "probe": "attnprobe.api.functions",
    "report": "attnprobe.api.functions",
    "run": "attnprobe.api.functions",
    "run_trial": "attnprobe.api.trial",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attnprobe' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
