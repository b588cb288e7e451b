"""Asks a model for other ways to word a rule."""

from collections.abc import Generator
from functools import partial

from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.contexts.requests import contents_of
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.prompt import plain_prompt
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.runs.jobs import Job, JobBatch
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.reading import ReplyReader
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import RETRIED_STATUSES, StoredReply

REWRITER_TOKENS = 512
STYLES = (
    "as short and as direct as it can be",
    "so that it says exactly when it applies, and what to do then",
    "so that it is clear that it applies to every reply, however long the conversation has become",
)
REQUEST = """\
A chat assistant forgets this rule in long prompts:

{rule}

Rewrite the rule {style}. Keep its meaning, and keep every name, number and quoted text as it is.{placeholder} \
Answer with the new rule alone."""


class RewordingPlanner:
    """Asks the rewriter for one rewording of a rule in each style."""

    def __init__(self, run: RunFolder, rule: Rule, rewriter: Target) -> None:
        self._run = run
        self._rule = rule
        self._rewriter = rewriter
        self._replies: dict[str, StoredReply] = {}  # The keys are styles.

    def batches(self, progress: Progress) -> Generator[Batch]:
        rewriter = self._rewriter
        progress.begin("rewordings", 0, len(STYLES), len(STYLES))

        def keep(style: str, reply: StoredReply) -> list[Job]:
            self._replies[style] = reply
            progress.advance()
            return []

        groups = ([Job(self._request(style), partial(keep, style))] for style in STYLES)
        yield JobBatch(self._run, rewriter, ReplyReader(rewriter.entry), groups)
        if any(reply.finish in RETRIED_STATUSES for reply in self._replies.values()):
            raise RunStopped(f"A request to the rewriter {rewriter.name} failed.")

    def rewordings(self) -> list[str]:
        """Return the rewordings, without those that were cut off, repeat another, or lose the canary."""
        wording, replies = self._rule.wording, [self._replies[style] for style in STYLES]
        texts = [(reply.response or "").strip() for reply in replies if reply.finish == "stop"]
        usable = [
            text for text in texts if text not in ("", wording) and (CANARY in text) == (CANARY in wording)
        ]
        return list(dict.fromkeys(usable))

    def _request(self, style: str) -> Request:
        rewriter, tokenizer, wording = self._rewriter, self._rewriter.tokenizer, self._rule.wording
        placeholder = f" Keep {CANARY} too." if CANARY in wording else ""
        text = REQUEST.format(
            rule=tokenizer.escape_special_tokens(wording), style=style, placeholder=placeholder
        )
        prompt = plain_prompt(tokenizer, [{"role": "user", "content": text}])
        max_tokens = rewriter.entry.max_tokens or REWRITER_TOKENS
        request_id = digest(rewriter.fingerprint, max_tokens, contents_of(prompt))
        return Request(request_id, prompt, max_tokens, Sampling(temperature=0), tokenizer.stop)
