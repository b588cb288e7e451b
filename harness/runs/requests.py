"""Builds a plan's requests, one context at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

from harness.backends.protocol import Request
from harness.hashing import digest, digest_bytes, seed_from
from harness.prompts.padding import Padding
from harness.prompts.placement import Placer
from harness.prompts.prompt import Prompt
from harness.runs.cases import Case, Context
from harness.runs.plan import Plan


def build_requests(plan: Plan, contexts: Iterable[Context]) -> Iterator[tuple[Case, Request]]:
    padding = None
    for repeat, group in groupby(contexts, lambda context: context.repeat):
        padding = padding or Padding(plan.target.tokenizer)
        placer = Placer(plan.stream(repeat), padding, plan.filler_seed(repeat))
        for context in group:
            prompts = _prompts(plan, placer, context)
            hashes = {question: _hash(prompt) for question, prompt in prompts.items()}
            for case in context.cases:
                seed = None if plan.sampling.greedy else seed_from("sample", case.id)
                request_id = digest(plan.settings, hashes[case.question], seed)
                yield (
                    case,
                    Request(
                        request_id, prompts[case.question], plan.max_tokens, plan.sampling, plan.stop, seed
                    ),
                )


def _prompts(plan: Plan, placer: Placer, context: Context) -> dict[str, Prompt]:
    cell, frame = context.cell, plan.frame(context.cell, context.repeat)
    questions = list(dict.fromkeys(case.question for case in context.cases))
    asked = [plan.asked(question, context.repeat) for question in questions]
    if cell.length is None:
        prompts = frame.without_filler(asked)
    else:
        prompts = placer.place(frame, cell.length, cell.depth, asked)
    return dict(zip(questions, prompts, strict=True))


def _hash(prompt: Prompt) -> str:
    """The spans count too, since the stored attention is measured on them."""
    messages = [(message["role"], digest_bytes(message["content"].encode())) for message in prompt.messages]
    return digest(digest_bytes(prompt.token_ids.tobytes()), messages, prompt.spans)
