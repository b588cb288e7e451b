"""What a plan will take: trials, tokens and money."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.runs.assessing.judging import JUDGE_TOKENS
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.scoring.assessment import JUDGE_INSTRUCTIONS
from attnprobe_harness.spec.price import Price
from attnprobe_harness.trials.case import Context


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
class Estimate:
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


def estimate(plan: Plan) -> Estimate:
    requests, computed = Counter[Size](), 0
    trunks: dict[object, int] = {}
    for context in plan.contexts:
        reports = list(_self_reports(plan, context))
        requests.update([*_trials(plan, context), *reports])
        computed += context.fresh_tokens + sum(size.added for size in reports)
        trunk = (context.repeat, context.cell.density, context.trunk)
        trunks[trunk] = max(trunks.get(trunk, 0), context.fork)
    longest = max(context.length + plan.overhang(context.cell.rule) for context in plan.contexts)
    trials = Counter[str](case.arm for case in plan.cases)
    return Estimate(dict(trials), requests, computed + sum(trunks.values()), longest + plan.max_tokens)


def _trials(plan: Plan, context: Context) -> Iterator[Size]:
    yield Size(
        context.length, 0, plan.max_tokens, "written" if plan.reuses_context(context.cell.rule) else "unused"
    )
    yield from [Size(context.length, 0, plan.max_tokens, "read")] * (len(context.cases) - 1)


def _self_reports(plan: Plan, context: Context) -> Iterator[Size]:
    if plan.suite.self_report is None:
        return
    if plan.suite.self_report.mode == "inline":
        yield Size(0, context.length, plan.self_report_tokens, "unused")
        return
    added = plan.max_tokens + plan.follow_up_tokens(context.cell.rule)
    # Providers put a JSON schema before the prompt, so these miss the trials' cache. They may go out together,
    # and then each one writes the context again.
    size = Size(
        context.length,
        added,
        plan.self_report_tokens,
        "written" if plan.target.entry.structured_output else "read",
    )
    yield from (size for case in context.cases if case.arm != "recall")


def judge_cost(plan: Plan, judge: Target) -> float | None:
    if (price := judge.entry.price) is None:
        return None
    costs = {}
    for rule in plan.suite.rules:
        text = f"{JUDGE_INSTRUCTIONS} {rule.wording} {rule.rubric} {max(rule.questions, key=len)}"
        prompt = len(judge.tokenizer.encode(text).ids) + plan.max_tokens
        costs[rule.id] = price.of(prompt, judge.entry.max_tokens or JUDGE_TOKENS)
    return sum(costs[case.cell.rule.id] for case in plan.cases if case.arm != "recall")
