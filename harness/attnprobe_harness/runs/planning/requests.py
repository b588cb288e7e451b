"""Builds a plan's requests, one context at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.hashing import digest, digest_bytes, seed_from
from attnprobe_harness.prompts.padding import padding_for
from attnprobe_harness.prompts.placement import Placer
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.trials.case import Case, Context


def with_placers(plan: Plan, contexts: Iterable[Context]) -> Iterator[tuple[Context, Placer]]:
    for (repeat, density), group in groupby(contexts, lambda c: (c.repeat, c.cell.density or 0)):
        padding = padding_for(plan.target.tokenizer)
        placer = Placer(plan.stream(repeat, density), padding, plan.filler_seed(repeat))
        yield from ((context, placer) for context in group)


def build_requests(plan: Plan, contexts: Iterable[Context]) -> Iterator[tuple[Case, Request]]:
    for context, placer in with_placers(plan, contexts):
        prompts, reused = _prompts(plan, placer, context), plan.reuses_context(context.cell.rule)
        hashes = {question: prompt_hash(prompt) for question, prompt in prompts.items()}
        for case in context.cases:
            seed = None if plan.sampling.greedy else seed_from("sample", case.id)
            request_id, prompt = digest(plan.settings, hashes[case.question], seed), prompts[case.question]
            settings = (plan.max_tokens, plan.sampling, plan.stop, seed)
            yield case, Request(request_id, prompt, *settings, reused=reused, label=str(context.cell))


def prompt_hash(prompt: Prompt) -> str:
    """The spans count too, since the stored attention is measured on them."""
    messages = [(message["role"], digest_bytes(message["content"].encode())) for message in prompt.messages]
    return digest(digest_bytes(prompt.token_ids.tobytes()), messages, prompt.spans)


def _prompts(plan: Plan, placer: Placer, context: Context) -> dict[str, Prompt]:
    cell, frame = context.cell, plan.frame(context.cell, context.repeat)
    questions = list(dict.fromkeys(case.question for case in context.cases))
    asked = [plan.asked(question, context.repeat) for question in questions]
    prompts = (
        placer.place(frame, cell.length, cell.depth, asked) if cell.length else frame.without_filler(asked)
    )
    return dict(zip(questions, prompts, strict=True))
