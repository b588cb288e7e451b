"""How a server's reply ended: whole, cut short, or with nothing to score."""

from collections.abc import Sequence
from dataclasses import dataclass

from attnprobe_harness.backends.protocol import Finish
from attnprobe_harness.backends.served.provider import Completion
from attnprobe_harness.checks.refusal import refuses
from attnprobe_harness.config.models import ModelEntry

NO_ANSWER = "The response holds no answer."
UNKNOWN_FINISH = "The reply may be broken off: it has the finish reason"

CALLING = ("tool_calls", "tool_use", "function_call")
# Any other reason is an error: half of a reply would keep a prohibition that the whole one breaks.
FINISHES: dict[Finish, tuple[str, ...]] = {
    "stop": (
        *("", "stop", "stop_sequence", "end_turn", "end", "eos", "eos_token", "complete", "completed"),
        *CALLING,
    ),
    "length": ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    "filtered": (
        *("content_filter", "content_filtered", "refusal", "safety", "sensitive", "recitation"),
        *("prohibited_content", "blocklist", "guardrail_intervened"),
    ),
}


@dataclass(frozen=True, slots=True)
class Ending:
    text: str
    finish: Finish
    error: str | None = None


def ending_of(completion: Completion, max_tokens: int, stops: Sequence[str], entry: ModelEntry) -> Ending:
    text, reason = storable(completion.text) or "", str(completion.finish_reason or "")
    finish = next((ours for ours, theirs in FINISHES.items() if reason.lower() in theirs), None)
    if reason in (entry.stop_reasons or ()):
        finish = "stop"
    if finish is None:
        fix = "If that is this server's word for a whole reply, add it to stop_reasons in the model's entry."
        return Ending(text, "error", f"{UNKNOWN_FINISH} {reason[:60]!r}. {fix}")
    # Some servers say "stop" whatever ended the reply. A count far past the limit shows that it cut nothing.
    if finish == "stop" and completion.completion_tokens in (max_tokens, max_tokens + 1):
        finish = "length"
    if cuts := [text.index(stop) for stop in stops if stop in text]:
        text, finish = text[: min(cuts)], "stop" if finish == "length" else finish
    if reason.lower() in CALLING and not completion.calls:
        return Ending(text, "error", f"The response ends with {reason}, and holds no tool call.")
    # Checks read only the text, so they would take a refusal in other words for compliance.
    return Ending(text, "filtered" if completion.refused and not refuses(text) else finish)


def storable(text: str | None) -> str | None:
    """JSON can spell half a surrogate pair, which no file can hold."""
    return None if text is None else text.encode(errors="replace").decode()
