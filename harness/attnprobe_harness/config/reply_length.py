"""How many tokens a reply needs before its checks can decide it."""

from collections.abc import Sequence

from attnprobe_harness.checks.partial_regex import asserts_an_end
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError

START_TOKENS = 64  # This is enough to see how a reply starts.
AGENT_TOKENS = 256  # A reply that may call a tool needs more, since half a call cannot be read.
WHOLE_REPLY_TOKENS = 1024  # An ordinary reply ends within this.
TOKENS_PER_WORD = 3  # This leaves room for a reply to run past the words that a rule asks for.


def tokens_to_decide(checks: Sequence[Check]) -> int:
    """Return a `max_tokens` at which an ordinary reply gets a verdict from each of the checks."""
    if all(_reads_only_the_start(check) for check in checks):
        # No tokenizer takes more than one token for a byte.
        openings = (text for check in checks for text in check.values_of("starts_with"))
        return max([START_TOKENS, *(len(text.encode()) for text in openings)])
    least_words = (bounds.min or 0 for check in checks for bounds in check.values_of("words"))
    return max([WHOLE_REPLY_TOKENS, *(TOKENS_PER_WORD * words for words in least_words)])


def needs_the_end(check: Check) -> bool:
    """Return whether the check is about a reply's end or its length, for which no `score_first` can stand in."""
    patterns = [*check.values_of("regex"), *(counted.regex or "" for counted in check.values_of("count"))]
    is_about_the_whole = any(check.values_of(key) for key in ("ends_with", "json", "words", "sentences"))
    return is_about_the_whole or any(map(asserts_an_end, patterns))


def require_scorable_start(score_first: int | None, entry: ModelEntry) -> None:
    """Refuse `score_first` for a model whose replies would not be cut at that many tokens."""
    if score_first and entry.max_tokens not in (None, score_first):
        raise InputError(
            f"The suite has score_first: {score_first}, and the entry of {entry.model} has max_tokens: "
            f"{entry.max_tokens}, so its replies would not be cut there. Remove one of them."
        )


def _reads_only_the_start(check: Check) -> bool:
    return not check.reads_calls and all(kind.reads_only_the_start for _, kind, _ in check.leaves())
