"""The pseudo-model `logged`, which replays the replies in conversation logs so that they can be scored."""

import platform
from collections import deque
from collections.abc import Generator, Iterable
from importlib.metadata import version

from attnprobe_harness.backends.protocol import Backend, Finish, Reply, Request, Target
from attnprobe_harness.checks.refusal import refuses
from attnprobe_harness.config.models import LOGGED, ModelEntry
from attnprobe_harness.logs.conversation import calls_in
from attnprobe_harness.prompts.contents_only import NullTokenizer


class LoggedBackend(Backend):
    """Answers each request with the reply that its log holds, and calls no model."""

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        for request in requests:
            assert request.prompt.logged is not None
            message = request.prompt.logged.reply
            text = message["content"]
            reasoning = message.get("reasoning_content")
            # If the log marks a refusal that `refuses` misses, checks would take the text for compliance.
            is_marked_refusal = text in request.prompt.logged.conversation.refusals
            finish: Finish = "filtered" if is_marked_refusal and not refuses(text) else "stop"
            yield Reply(request, text, finish, latency_s=0, reasoning=reasoning, calls=calls_in(message))


def logged_target(name: str, entry: ModelEntry) -> Target:
    """Return a `Target` that stands for whichever model wrote the logs. It has no real tokenizer or window."""
    return Target(
        name=name,
        entry=entry,
        version=LOGGED,
        fingerprint=LOGGED,
        tokenizer=NullTokenizer(),
        window=0,
        backend=LoggedBackend(),
        provenance={"python": platform.python_version(), "attnprobe": version("attnprobe")},
        memory=lambda tokens: None,
    )
