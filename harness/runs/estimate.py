"""What a plan will take: trials, tokens and money."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from harness.backends.protocol import Target
from harness.runs.judging import JUDGE_TOKENS
from harness.runs.plan import Plan
from harness.scoring.assessment import JUDGE_INSTRUCTIONS


@dataclass(frozen=True, slots=True)
class Estimate:
    """With one attempt at each self-report and each judgement."""

    trials: dict[str, int]  # by arm
    prompt_tokens: int
    computed_tokens: int  # with shared prefixes counted once
    repeated_tokens: int  # of contexts that an earlier request sent whole
    reply_tokens: int  # at most
    longest: int  # prompt and reply

    def cost(self, target: Target) -> tuple[float, float] | None:
        """With each context cached after its first request, and with no cache hit."""
        if (price := target.entry.price) is None:
            return None
        written = self.prompt_tokens - self.repeated_tokens if self.repeated_tokens else 0
        cached = price.of(self.prompt_tokens, self.reply_tokens, self.repeated_tokens, written)
        return cached, price.of(self.prompt_tokens, self.reply_tokens)


def estimate(plan: Plan) -> Estimate:
    trials = Counter[str](case.arm for case in plan.cases)
    mode = plan.suite.self_report.mode if plan.suite.self_report else None
    prompt = computed = repeated = 0
    reply = trials.total() * plan.max_tokens
    trunks: dict[object, int] = {}
    for context in plan.contexts:
        reports = sum(case.arm != "recall" for case in context.cases) if mode == "followup" else 0
        added = reports and reports * (plan.max_tokens + plan.follow_up_tokens(context.cell.rule))
        inline = context.length if mode == "inline" else 0
        prompt += context.length * (len(context.cases) + reports) + added + inline
        repeated += context.length * (len(context.cases) + reports - 1)
        computed += context.fresh_tokens + added + inline
        reply += (reports + bool(inline)) * plan.self_report_tokens
        trunk = (context.repeat, context.cell.density, context.trunk)
        trunks[trunk] = max(trunks.get(trunk, 0), context.fork)
    longest = max(context.length + plan.overhang(context.cell.rule) for context in plan.contexts)
    return Estimate(
        dict(trials), prompt, computed + sum(trunks.values()), repeated, reply, longest + plan.max_tokens
    )


def judge_cost(plan: Plan, judge: Target) -> float | None:
    if (price := judge.entry.price) is None:
        return None
    texts = {
        rule.id: f"{JUDGE_INSTRUCTIONS} {rule.wording} {rule.rubric} {max(rule.questions, key=len)}"
        for rule in plan.suite.rules
    }
    tokens = {rule: len(judge.tokenizer.encode(text).ids) + plan.max_tokens for rule, text in texts.items()}
    judged = [tokens[case.cell.rule.id] for case in plan.cases if case.arm != "recall"]
    return price.of(sum(judged), len(judged) * (judge.entry.max_tokens or JUDGE_TOKENS))
