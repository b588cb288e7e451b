"""Extends a finished prompt: with the start of its reply (a prefill), or with feedback on a reply that failed."""

from dataclasses import replace

import numpy as np

from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.chat import sanitize_message
from attnprobe_harness.prompts.prompt import Prompt, plain_prompt, shared_length
from attnprobe_harness.prompts.tokenizer import Tokenizer


def with_prefill(prompt: Prompt, prefill: str, tokenizer: Tokenizer) -> Prompt:
    """Return the prompt with the reply's first words after it, tokenized as a server would tokenize the whole."""
    if not prefill:
        return prompt
    text = tokenizer.escape_special_tokens(prefill)
    ending, both = tokenizer.encode(prompt.ending).ids, tokenizer.encode(prompt.ending + text).ids
    unchanged = shared_length(ending, both)  # The prefill's first token may take in the template's last one.
    kept = len(prompt) - (len(ending) - unchanged)
    ids = np.concatenate([prompt.token_ids[:kept], both[unchanged:]])
    context = prompt.context if len(prompt.context) <= kept else ids[:kept]
    return replace(
        prompt, context=context, tail=ids[len(context) :].copy(), prefill=text, prefill_tokens=len(ids) - kept
    )


def with_feedback(prompt: Prompt, feedback: list[Message], tokenizer: Tokenizer) -> Prompt:
    """Return the prompt of a retry. It keeps the spans that the new messages leave where they were."""
    added = [sanitize_message(tokenizer, message) for message in feedback]
    longer = plain_prompt(tokenizer, [*prompt.messages, *added], after=prompt)
    unchanged = shared_length(prompt.token_ids, longer.token_ids)
    spans = {name: ranges for name, ranges in prompt.spans.items() if ranges[-1][1] <= unchanged}
    return replace(longer, position=prompt.position, spans=spans, retries=prompt.retries + 1)


def whole_reply(prefill: str, text: str) -> str:
    """Return a prefilled reply from its start. Some servers repeat the prefill, and others send only the rest."""
    return text if text.lstrip().startswith(prefill) else prefill + text
