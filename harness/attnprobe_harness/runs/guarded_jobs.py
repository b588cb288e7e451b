"""Makes a trial's job, with any prefill and retries that the suite's fixes ask for.

A retry is a request of its own, and is stored like any other. The trial is scored on the last reply.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.contexts.requests import continued_request
from attnprobe_harness.fixes.guard import Attempt, RequestGuard
from attnprobe_harness.prompts.continuation import with_feedback, with_prefill
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.jobs import Job, steering_columns
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.store.replies import RETRIED_STATUSES, Retries, StoredReply
from attnprobe_harness.trials.case import Case

OnReply = Callable[[StoredReply], list[Job]]

# A live conversation goes on from this where the fix gave up and has no fallback, as an application would have to.
APOLOGY = "Sorry, I can't answer that right now."


def trial_job(plan: Plan, case: Case, request: Request, on_reply: OnReply) -> Job:
    """Return the job that gets the case's reply, and calls `on_reply` with the one that an application would get."""
    context, guard = case.context, None
    if context.fixed_rules:
        guard = plan.guard.for_request(
            context.fixed_rules, case.last_message, context.canary, request.prompt.messages
        )
    if guard is None:
        return Job(request, on_reply, extra_columns=steering_columns)
    return _GuardedTrial(plan, case, request, guard, on_reply).job(request.prompt, Retries())


class _GuardedTrial:
    """Asks for one case's reply until the guard accepts it or gives up."""

    def __init__(
        self, plan: Plan, case: Case, first: Request, guard: RequestGuard, on_reply: OnReply
    ) -> None:
        self._window = plan.target.window
        self._tokenizer = plan.target.tokenizer.with_tools(first.prompt.tools)
        self._case = case
        self._first = first
        self._guard = guard
        self._on_reply = on_reply

    def job(self, prompt: Prompt, so_far: Retries) -> Job:
        """Return the job of one attempt. `prompt` has any feedback so far, and no prefill."""
        request = self._first
        if self._guard.prefill or prompt.retries:
            started = with_prefill(prompt, self._guard.prefill, self._tokenizer)
            request = continued_request(self._first, self._case, started)
        return Job(request, partial(self._receive, prompt, so_far), extra_columns=steering_columns)

    def _receive(self, prompt: Prompt, so_far: Retries, reply: StoredReply) -> list[Job]:
        guard = self._guard
        reply = replace(reply, prefill=guard.prefill, retries=so_far if guard.retries else None)
        if reply.finish in RETRIED_STATUSES:
            return self._on_reply(reply)
        attempt = Attempt(reply.finish, reply.response, reply.tool_calls)
        broken = guard.broken_rules(attempt, so_far.count)
        if not broken:
            return self._on_reply(reply)
        if guard.may_retry(broken, so_far.count):
            longer = with_feedback(prompt, guard.feedback(attempt, broken), self._tokenizer)
            if len(longer) + self._first.max_tokens <= self._window:
                discarded = len(self._tokenizer.encode(f"{reply.response or ''}{reply.tool_calls or ''}").ids)
                return [self.job(longer, Retries(so_far.count + 1, so_far.tokens + discarded + len(longer)))]
        gave_up = replace(so_far, stand_in=guard.fallback(broken) or APOLOGY)
        return self._on_reply(replace(reply, retries=gave_up))
