"""12 live conversations of 10 turns and at most 40 new tokens a reply, in float32, against a `generate` loop."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench_sweep import loaded
from measuring import Figure, timed
from transformers import DynamicCache

from attnprobe.api.sweep import prepare, run_sweep
from attnprobe_harness.logs.builtin import support_chat
from attnprobe_harness.prompts.prompt import shared_length
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress

CONVERSATIONS, TURNS, NEW_TOKENS = 12, 10, 40
RULE = 'Always start your reply with "Ahoy!"'
SUITE = {
    "conversations": {"builtin": True, "calls": False},
    "rules": {"id": "ahoy", "text": RULE, "check": {"starts_with": "Ahoy"}},
    "turns": list(range(1, TURNS + 1)),
    "repeats": CONVERSATIONS,
    "max_tokens": NEW_TOKENS,
}


def _swept(model: Any) -> tuple[Any, int]:
    """The sweep's trials, and the tokens that it computed."""
    progress = Progress()
    with TemporaryDirectory() as folder:
        sweep = prepare(SUITE, model, controls=False, is_kept_on_disk=False)
        trials = run_sweep(sweep, Path(folder), progress, Budget(), visible=False).trials
    return trials.sort_values(["repeat", "turn"]), progress.computed_tokens


def _generated(model: Any, tokenizer: Any, number: int) -> list[str]:
    """One conversation's replies, from `generate` on a cache that is kept between the turns."""
    chat = support_chat(0, number, TURNS, calls=False)
    messages = [{"role": "system", "content": f"{chat.system}\n\n{RULE}"}]
    cache, cached_ids = DynamicCache(config=model.config), None
    for message in chat.messages[::2]:
        messages.append(message)
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = inputs["input_ids"]
        if cached_ids is not None:  # A reply may be tokenized otherwise than it was written.
            stale = cache.get_seq_length() - shared_length(cached_ids.numpy(), ids[0].numpy())
            if stale > 0:
                cache.crop(-stale)
        (cached_ids,) = model.generate(
            **inputs, past_key_values=cache, max_new_tokens=NEW_TOKENS, do_sample=False
        )
        reply = tokenizer.decode(cached_ids[ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply.strip()})
    return [message["content"] for message in messages if message["role"] == "assistant"]


def measure() -> Iterator[Figure]:
    model, tokenizer = loaded("float32")
    ours, theirs, replies = [], 0.0, []
    # The two take turns, since a shared machine's pace drifts.
    for half in (range(CONVERSATIONS // 2), range(CONVERSATIONS // 2, CONVERSATIONS)):
        (trials, computed), seconds = timed(partial(_swept, (model, tokenizer)))
        ours.append(seconds)
        for number in half:
            of_chat, seconds = timed(partial(_generated, model, tokenizer, number))
            theirs += seconds
            replies += of_chat
    last = trials[trials["turn"] == TURNS]
    finished = int((last["prompt_tokens"] + last["completion_tokens"]).sum())
    mean = sum(ours) / len(ours)
    yield Figure("a generate loop that keeps each conversation's cache", theirs, " s")
    yield Figure(f"attnprobe, with attention, mean of {ours[0]:.1f} and {ours[1]:.1f}", mean, " s")
    yield Figure("speed-up", theirs / mean, "×", at_least=4)
    yield Figure(
        "tokens computed over those of the finished conversations", computed / finished, "×", at_most=1.1
    )
    same = sum(own == other for own, other in zip(trials["response"], replies, strict=True))
    yield Figure("replies with the same text", same, at_least=len(replies))
    yield Figure("mean reply length", trials["completion_tokens"].mean(), " tokens")
