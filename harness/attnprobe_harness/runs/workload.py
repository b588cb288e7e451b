"""What a plan will take: trials, tokens and money."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.price import Price
from attnprobe_harness.contexts.chat_contexts import ChatContext, ChatContexts, LoggedContexts
from attnprobe_harness.runs.judging import JUDGE_TOKENS, fixed_judge_tokens
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.trials.case import Case, by_context, by_prompt


@dataclass(frozen=True, slots=True)
class Size:
    """Of one request. Each is priced alone, since a price may depend on the prompt's length."""

    context: int
    added: int  # tokens of the prompt that follow the context
    reply: int  # at most
    cache: Literal["unused", "written", "read"]  # what becomes of the context, if all goes well

    def cost(self, price: Price, cache_hits: bool) -> float:
        prompt = self.context + self.added
        if self.cache == "read" and cache_hits:
            return price.of(prompt, self.reply, cached=self.context)
        return price.of(prompt, self.reply, written=0 if self.cache == "unused" else self.context)


@dataclass(frozen=True, slots=True)
class Workload:
    """With one attempt at each self-report and each judgement."""

    trials: dict[str, int]  # by arm
    requests: Counter[Size]
    computed_tokens: int  # with shared prefixes counted once
    longest: int  # prompt and reply

    @property
    def prompt_tokens(self) -> int:
        return sum((size.context + size.added) * count for size, count in self.requests.items())

    @property
    def reply_tokens(self) -> int:
        return sum(size.reply * count for size, count in self.requests.items())

    def cost(self, target: Target) -> tuple[float, float] | None:
        """With each context cached after its first request, and with no cache hit."""
        if (price := target.entry.price) is None:
            return None
        cached, uncached = (
            sum(size.cost(price, hits) * count for size, count in self.requests.items())
            for hits in (True, False)
        )
        return cached, uncached


def estimate(plan: Plan, only: list[Case] | None = None) -> Workload:
    """Of the whole grid, or of `only` some of its cases."""
    planned = only or plan.cases
    requests, computed, trunks, reply = Counter[Size](), 0, dict[object, int](), plan.settings.max_tokens
    for cases in by_prompt(planned):
        context, reports = cases[0].context, list(_self_reports(plan, cases))
        requests[Size(context.length, 0, reply, "written" if context.has_shared_prefix else "unused")] += 1
        requests[Size(context.length, 0, reply, "read")] += _replies(cases, plan.settings.sampling.greedy) - 1
        requests.update(reports)
        computed += context.fresh_tokens + sum(size.added for size in reports)
        trunk = (context.repeat, context.cell.noise_density, context.prefix_id)
        trunks[trunk] = max(trunks.get(trunk, 0), context.shared_prefix_tokens)
    trials = Counter[str](case.arm for case in planned)
    longest = max(
        case.context.length + plan.planned.overhang.get(case.context.rule.id, 0) for case in plan.cases
    )
    return Workload(dict(trials), requests, computed + sum(trunks.values()), longest + reply)


def _replies(cases: list[Case], greedy: bool) -> int:
    """That the cases of one prompt need."""
    return len({(c.question, c.sample) if greedy or c.context.shared else c.id for c in cases})


def _self_reports(plan: Plan, cases: list[Case]) -> Iterator[Size]:
    reply = plan.settings.self_report_tokens
    if plan.suite.reports == "inline":
        yield from (Size(0, context.length, reply, "unused") for context in by_context(cases))
    elif plan.suite.reports:
        for context in (case.context for case in cases if case.arm.assessed):
            added = plan.settings.max_tokens + plan.planned.follow_up_tokens[context.rule.id]
            # Providers put a JSON schema before the prompt, so these miss the trials' cache. They may go out
            # together, and then each one writes the context again.
            yield Size(
                context.length, added, reply, "written" if plan.target.entry.structured_output else "read"
            )


def judge_cost(plan: Plan, judge: Target) -> float | None:
    if (price := judge.entry.price) is None:
        return None
    fixed = {rule.id: fixed_judge_tokens(plan.suite, rule, judge) for rule in plan.suite.rules}
    chats = plan.source.chats if isinstance(plan.source, ChatContexts | LoggedContexts) else []

    @cache
    def tokens_before(repeat: int) -> list[int]:
        """Count, for each message of a conversation, the tokens of its own system prompt and of the history."""
        chat = chats[repeat].conversation
        texts = [json.dumps(message, ensure_ascii=False) for message in chat.messages]
        own_system = "" if plan.suite.system_prompt else chat.system
        return list(accumulate(len(judge.tokenizer.encode(text).ids) for text in (own_system, *texts)))

    def cost(case: Case) -> float:
        context = case.context
        prompt = fixed[context.rule.id] + plan.settings.max_tokens
        if isinstance(context, ChatContext):
            prompt += tokens_before(context.repeat)[context.point.stop if context.point else 0]
        return price.of(prompt, judge.entry.max_tokens or JUDGE_TOKENS)

    return sum(cost(case) for case in plan.cases if case.arm.assessed)
