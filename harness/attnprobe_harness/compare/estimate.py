"""Estimates the tokens and the money that one model of a comparison will take."""

from collections.abc import Sequence
from dataclasses import dataclass

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.runs.prepared import PreparedSweep
from attnprobe_harness.runs.workload import CostEstimate, estimate_workload, judge_cost, user_cost
from attnprobe_harness.trials.case import Case


@dataclass(frozen=True, slots=True)
class ModelEstimate:
    """What one model takes to answer all of its samples."""

    target: Target
    prompt_tokens: int  # In live conversations, this holds if the replies are like the logged ones.
    reply_tokens: int  # This is an upper bound.
    cost: CostEstimate | None  # It is None if the model has no price.
    other_cost: float  # This is for a judge and for a model that plays the user, where they have a price.
    is_live: bool  # If true, some of its samples are in live conversations.


def estimate_model(parts: Sequence[tuple[PreparedSweep, list[Case]]]) -> ModelEstimate:
    """Return the estimate for one model, given its sweep of each part with the cases that are run there."""
    target = parts[0][0].plan.target
    workloads = []
    other_cost = 0.0
    for sweep, cases in parts:
        if not cases:
            continue
        workloads.append(estimate_workload(sweep.plan, cases))
        if sweep.judge:
            other_cost += judge_cost(sweep.plan, sweep.judge, cases) or 0
        if user := sweep.plan.settings.user:
            other_cost += user_cost(workloads[-1], user) or 0
    costs = [cost for workload in workloads if (cost := workload.cost(target))]
    return ModelEstimate(
        target,
        prompt_tokens=sum(workload.likely_prompt_tokens or workload.prompt_tokens for workload in workloads),
        reply_tokens=sum(workload.reply_tokens for workload in workloads),
        cost=sum(costs[1:], costs[0]) if costs else None,
        other_cost=other_cost,
        is_live=any(workload.likely_requests is not None for workload in workloads),
    )
