"""Asks a model for other ways to word a rule."""

from contextlib import closing
from functools import partial

from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.prompt import plain_prompt
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.dispatch import Dispatcher, Job
from attnprobe_harness.runs.planning.requests import contents_of
from attnprobe_harness.scoring.reading import Reader
from attnprobe_harness.spec.sampling import Sampling
from attnprobe_harness.spec.suite import Rule
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import RETRIED, Stored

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


def rewordings(run: RunFolder, rule: Rule, rewriter: Target, budget: Budget) -> list[str]:
    """Without those that were cut off, repeat another, or lose the canary."""
    answers: dict[str, Stored] = {}
    placeholder = f" Keep {CANARY} too." if CANARY in rule.wording else ""
    limit, tokenizer = rewriter.entry.max_tokens or REWRITER_TOKENS, rewriter.tokenizer

    def keep(style: str, reply: Stored) -> list[Job]:
        answers[style] = reply
        return []

    def job(style: str) -> list[Job]:
        text = REQUEST.format(rule=tokenizer.defuse(rule.wording), style=style, placeholder=placeholder)
        prompt = plain_prompt(tokenizer, [{"role": "user", "content": text}])
        own_id = digest(rewriter.fingerprint, limit, contents_of(prompt))
        return [
            Job(Request(own_id, prompt, limit, Sampling(temperature=0), tokenizer.stop), partial(keep, style))
        ]

    with closing(rewriter.backend):
        Dispatcher(run, rewriter, budget, Reader(rewriter.entry)).run(map(job, STYLES))
    if any(reply.finish in RETRIED for reply in answers.values()):
        raise RunStopped(f"A request to the rewriter {rewriter.name} failed.")
    texts = ((answers[style].response or "").strip() for style in STYLES if answers[style].finish == "stop")
    usable = (
        text for text in texts if text not in ("", rule.wording) and (CANARY in text) == bool(placeholder)
    )
    return list(dict.fromkeys(usable))
