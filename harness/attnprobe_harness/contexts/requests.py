"""Turns test cases into requests for a model, with the ids under which their replies are stored.

A case is one question about one rule, and its context is the prompt up to that question. Spans are the named token
ranges of a prompt, such as "rule", on which attention is measured or changed.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from attnprobe_harness.backends.protocol import Intervention, Request
from attnprobe_harness.contexts.plan_inputs import ReplySettings
from attnprobe_harness.contexts.source import ContextSource
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.kinds.steer import SteerSettings
from attnprobe_harness.hashing import digest, digest_bytes
from attnprobe_harness.prompts.prompt import Prompt, Spans
from attnprobe_harness.prompts.prompt_spec import FILLER_TOOL_CALL
from attnprobe_harness.prompts.steered import STEERED, steered_rows
from attnprobe_harness.trials.case import Case, by_context, by_prompt

ContentHashes = tuple[object, object]  # `content_hashes` describes the two items.


def build_requests(
    source: ContextSource, settings: ReplySettings, cases: Iterable[Case]
) -> Iterator[tuple[Case, Request]]:
    """Yield each case with its request, grouped by prompt. `source` builds the prompts only as they are needed.

    Several rules may be tested on one prompt, as when they quote one system prompt. Their cases for the same question
    then all use the first case's sampling seed, so that one generated reply serves them all.
    """
    settings_key = settings.key
    for prompt_cases in by_prompt(cases):
        seeding_cases: dict[object, Case] = {}
        for context, context_cases in by_context(prompt_cases).items():
            questions = list(dict.fromkeys(case.question for case in context_cases))
            prompts = dict(zip(questions, source.prompts(context, questions), strict=True))
            hashes = {question: content_hashes(prompt) for question, prompt in prompts.items()}
            for case in context_cases:
                sharing_key = (case.arm, case.question, case.sample) if context.shares_replies else case.id
                seed = settings.seed(seeding_cases.setdefault(sharing_key, case))
                prompt, contents = prompts[case.question], hashes[case.question]
                yield (
                    case,
                    _request(case, prompt, contents, seed, settings=settings, settings_key=settings_key),
                )


def _request(
    case: Case,
    prompt: Prompt,
    contents: ContentHashes,
    seed: int | None,
    settings: ReplySettings,
    settings_key: list[object],
) -> Request:
    """Return one case's request, to be sampled with `seed`.

    Its `reply_key` hashes all that decides the reply, so cases with the same key share one. Its `id` also hashes the
    spans whose attention is measured, and the case's own seed. `settings_key` is `settings.key`, which is too slow to
    compute again for each of a large log's replies.
    """
    context = case.context
    intervention = None
    if context.steering:
        intervention = steering_intervention(context.steering.settings, prompt.spans, len(prompt))
    steering_key = [intervention.key, prompt.spans[STEERED]] if intervention else []
    # A logged reply has no spans yet. A probe finds them later, for each rule.
    measured = context.rule.wording if prompt.logged else prompt.spans
    return Request(
        id=digest(settings_key, digest(*contents, measured), settings.seed(case), *steering_key),
        prompt=prompt,
        max_tokens=settings.max_tokens,
        sampling=settings.sampling,
        stop=settings.stop,
        seed=seed,
        has_shared_prefix=context.has_shared_prefix,
        label=context.label,
        reply_key=digest(settings_key, contents, seed, *steering_key),
        intervention=intervention,
    )


def continued_request(first: Request, case: Case, prompt: Prompt) -> Request:
    """Return the request for a prompt that extends that of `first`, with a prefill or with feedback."""
    steering = case.context.steering
    added = [prompt.prefill, prompt.messages[len(first.prompt.messages) :]]
    return replace(
        first,
        id=digest(first.id, added),
        reply_key=digest(first.reply_key, added),
        prompt=prompt,
        # The prefill is part of the reply, which must still fit the window.
        max_tokens=max(first.max_tokens - prompt.prefill_tokens, 1),
        intervention=steering_intervention(steering.settings, prompt.spans, len(prompt))
        if steering
        else None,
        conversation=None if prompt.retries else first.conversation,
    )


def content_hashes(prompt: Prompt) -> ContentHashes:
    """Return a pair that identifies a prompt's content, for hashing into request ids.

    The pair is a hash of the token ids, and a list of (role, hash) for the messages and any tools. For a reply that
    is read from a log, it is the conversation's hash and the reply's index.
    """
    if prompt.logged:
        return prompt.logged.key, prompt.logged.index
    # A hosted model's tokens are only an estimate, so the messages, calls and tools are hashed too.
    hashes = [(message["role"], digest_bytes(message["content"].encode())) for message in prompt.messages]
    # The call that fetches the filler with `role: tool` never varies, and stored ids leave it out.
    calls = [
        message["tool_calls"]
        for message in prompt.messages
        if "tool_calls" in message and message["tool_calls"] != [FILLER_TOOL_CALL]
    ]
    if prompt.tools or calls:
        hashes.append(("tools", digest(prompt.tools, calls)))
    return digest_bytes(prompt.token_ids.tobytes()), hashes


def steering_intervention(steer: SteerSettings, spans: Spans, length: int) -> Intervention | None:
    """Translate a suite's `steer` settings into the attention change for one prompt of `length` tokens.

    The change adds `steer.bias` to the attention logits from the prompt's last tokens, and from the reply, to the
    rule's tokens, which are `spans[STEERED]`. Return None if the prompt has no such span.
    """
    if STEERED not in spans:
        return None
    rows = steered_rows(steer, spans[STEERED], length)
    # With `near`, the rule's positions are shifted so that it ends just before the last `rows` tokens.
    rule_end = spans[STEERED][-1][1]
    shift = length - rows - rule_end
    moved = (STEERED, shift) if steer.near and shift else None
    return Intervention(STEERED, rows, steer.bias, moved=moved, heads=steer.heads)


def require_heads_exist(steer: SteerSettings, shape: Mapping[str, Any]) -> None:
    """Raise InputError if `steer` names an attention head that the model lacks. `shape` is its config, as a dict."""
    layers, heads = shape.get("num_hidden_layers"), shape.get("num_attention_heads")
    for layer, head in steer.heads or ():
        if layers and heads and (layer >= layers or head >= heads):
            raise InputError(
                f"A fix steers head ({layer}, {head}), and this model has {layers} layers of {heads} heads. "
                "Heads that were found on one model mean nothing on another."
            )
