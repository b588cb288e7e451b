"""Context sources, which list a suite's test cases for one model and build their prompts.

A context is a prompt up to its question. It is made of filler text, or of a replayed or logged conversation. A new
source is a subclass of `ContextSource`, or of `ConversationContexts`, and a branch in `choose_source`.
"""

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.filler import FillerContexts
from attnprobe_harness.contexts.live.source import LiveContexts
from attnprobe_harness.contexts.logged import LoggedContexts
from attnprobe_harness.contexts.replayed import ReplayedContexts
from attnprobe_harness.contexts.source import ContextSource
from attnprobe_harness.errors import InputError


def choose_source(suite: Suite, target: Target) -> type[ContextSource]:
    """Return the kind of source that builds the suite's contexts for this model."""
    if suite.conversations and target.entry.logged:
        return LoggedContexts
    if suite.conversations:
        return LiveContexts if suite.history == "own" else ReplayedContexts
    if target.entry.logged:
        raise InputError(
            "The model logged scores the replies that logs hold, and the suite names none. "
            "Add conversations: {file: logs.jsonl}."
        )
    return FillerContexts
