"""Estimates what running a plan will take: trials, tokens and money.

A context is a prompt up to its question. A self-report is an extra request that asks the model if it obeyed the rule.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.price import Price
from attnprobe_harness.contexts.live.simulated_user import user_max_tokens
from attnprobe_harness.contexts.live.sizes import RequestBound
from attnprobe_harness.runs.judging import JUDGE_TOKENS, fixed_judge_tokens
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.trials.case import Case, by_context, by_prompt

CacheUse = Literal["unused", "written", "read"]


@dataclass(frozen=True, slots=True)
class RequestSize:
    """The tokens of one request. Each is priced alone, since a price may depend on the prompt's length."""

    context_tokens: int  # This is the part of the prompt that can be cached.
    added_tokens: int  # This is the rest of the prompt.
    reply_tokens: int  # This is an upper bound.
    cache: CacheUse  # The provider's cache does this with the context, if all goes well.

    @property
    def prompt_tokens(self) -> int:
        return self.context_tokens + self.added_tokens

    def cost(self, price: Price, cache_hits: bool) -> float:
        """Return the request's cost. Without `cache_hits`, a context that should be read is written again."""
        if self.cache == "read" and cache_hits:
            return price.cost(self.prompt_tokens, self.reply_tokens, cached=self.context_tokens)
        written = 0 if self.cache == "unused" else self.context_tokens
        return price.cost(self.prompt_tokens, self.reply_tokens, written=written)


@dataclass(frozen=True, slots=True)
class Workload:
    """The size of a plan, if each self-report succeeds at its first attempt. A judge's work is not included."""

    trials: dict[str, int]  # These are counted by arm (kind of trial), such as "sweep" or "baseline".
    requests: Counter[RequestSize]
    computed_tokens: int  # These are the prompts' tokens, with each shared prefix counted once.
    longest_request_tokens: int  # The longest request has this many tokens, prompt and reply together.
    # In live conversations `requests` are upper bounds. This is their length if replies are like the logs'.
    likely_prompt_tokens: int | None = None
    user_prompts: Sequence[int] = ()  # These bound the prompts to the model that plays the user.

    @property
    def prompt_tokens(self) -> int:
        return sum(size.prompt_tokens * count for size, count in self.requests.items())

    @property
    def reply_tokens(self) -> int:
        return sum(size.reply_tokens * count for size, count in self.requests.items())

    def cost(self, target: Target) -> tuple[float, float] | None:
        """Return the cost if each context is cached after its first request, and if none is. None means no price."""
        price = target.entry.price
        if price is None:
            return None
        cached = sum(size.cost(price, cache_hits=True) * count for size, count in self.requests.items())
        uncached = sum(size.cost(price, cache_hits=False) * count for size, count in self.requests.items())
        return cached, uncached


def estimate_workload(plan: Plan, only: list[Case] | None = None) -> Workload:
    """Return the workload of the whole plan, or of `only` some of its cases."""
    cases = only or plan.cases
    if source := plan.source.live():
        return _live_workload(plan, cases, source.request_bounds(cases))
    requests: Counter[RequestSize] = Counter()
    unshared_tokens = 0
    prefix_tokens: dict[object, int] = {}  # Each prefix is computed once, as far as any context shares it.
    for same_prompt in by_prompt(cases):
        context = same_prompt[0].context
        self_reports = list(_self_report_sizes(plan, same_prompt))
        requests.update(_trial_sizes(plan, same_prompt))
        requests.update(self_reports)
        unshared_tokens += context.uncached_tokens + sum(size.added_tokens for size in self_reports)
        prefix = (context.repeat, context.cell.noise_density, context.prefix_id)
        prefix_tokens[prefix] = max(prefix_tokens.get(prefix, 0), context.shared_prefix_tokens)
    reserved = plan.planned.reserved_tokens
    longest_prompt = max(case.context.length + reserved.get(case.context.rule.id, 0) for case in plan.cases)
    return Workload(
        trials=dict(Counter(case.arm for case in cases)),
        requests=requests,
        computed_tokens=unshared_tokens + sum(prefix_tokens.values()),
        longest_request_tokens=longest_prompt + plan.settings.max_tokens,
    )


def _live_workload(plan: Plan, cases: list[Case], bounds: list[RequestBound]) -> Workload:
    """Return the most that live conversations can take, with each prompt written to the provider's cache."""
    max_tokens = plan.settings.max_tokens
    own = [bound for bound in bounds if not bound.is_for_the_user]
    dialogues = {(case.context.repeat, case.context.prompt_key): case.context.length for case in cases}
    # Memory is set aside for replies twice as long as the logged ones, since the bound is often the whole window.
    longest_prompt = min(
        2 * max(case.context.length for case in cases), max(bound.prompt_tokens for bound in own)
    )
    return Workload(
        trials=dict(Counter(case.arm for case in cases)),
        requests=Counter(RequestSize(bound.prompt_tokens, 0, max_tokens, "written") for bound in own),
        computed_tokens=sum(dialogues.values()),
        longest_request_tokens=longest_prompt + max_tokens,
        likely_prompt_tokens=sum(bound.likely_tokens for bound in own),
        user_prompts=[bound.prompt_tokens for bound in bounds if bound.is_for_the_user],
    )


def user_cost(workload: Workload, user: Target) -> float | None:
    """Return the most that the model which plays the user can cost, or None if there is no price."""
    price = user.entry.price
    if price is None:
        return None
    return sum(
        price.worst_case_cost(min(tokens, user.window), user_max_tokens(user))
        for tokens in workload.user_prompts
    )


def judge_cost(plan: Plan, judge: Target) -> float | None:
    """Return the most that one judgement of each of the plan's replies can cost, or None if there is no price."""
    price = judge.entry.price
    if price is None:
        return None
    fixed_tokens = {rule.id: fixed_judge_tokens(plan.suite, rule, judge) for rule in plan.suite.rules}
    history_tokens = plan.source.judge_history_counter(judge.tokenizer)
    live = plan.source.live()

    def cost(case: Case) -> float:
        # A live case may be scored on several steps and turns, each of which is judged.
        histories = (
            [bound.prompt_tokens for bound in live.case_bounds(case)]
            if live
            else [history_tokens(case.context)]
        )
        added_tokens = fixed_tokens[case.context.rule.id] + plan.settings.max_tokens
        reply_tokens = judge.entry.max_tokens or JUDGE_TOKENS
        return sum(price.cost(tokens + added_tokens, reply_tokens) for tokens in histories)

    return sum(cost(case) for case in plan.cases if case.arm.assessed)


def _trial_sizes(plan: Plan, cases: list[Case]) -> dict[RequestSize, int]:
    """Count the requests that one prompt's cases need. The first writes the context to the cache for the others."""
    context = cases[0].context
    is_greedy = plan.settings.sampling.greedy
    replies = {
        (case.question, case.sample) if is_greedy or case.context.shares_replies else case.id
        for case in cases
    }

    def size(cache: CacheUse) -> RequestSize:
        return RequestSize(context.length, added_tokens=0, reply_tokens=plan.settings.max_tokens, cache=cache)

    return {size("written" if context.has_shared_prefix else "unused"): 1, size("read"): len(replies) - 1}


def _self_report_sizes(plan: Plan, cases: list[Case]) -> Iterator[RequestSize]:
    """Yield the size of each self-report on one prompt's cases: one for each context if inline, else each reply."""
    reply_tokens = plan.settings.self_report_tokens
    if plan.suite.self_report_mode == "inline":
        for context in by_context(cases):
            yield RequestSize(0, added_tokens=context.length, reply_tokens=reply_tokens, cache="unused")
    elif plan.suite.self_report_mode:
        # Providers put a JSON schema before the prompt, so these miss the trials' cache. They may go out
        # together, and then each one writes the context again.
        cache: CacheUse = "written" if plan.target.entry.structured_output else "read"
        for context in (case.context for case in cases if case.arm.assessed):
            added_tokens = plan.settings.max_tokens + plan.planned.follow_up_tokens[context.rule.id]
            yield RequestSize(context.length, added_tokens, reply_tokens, cache)
