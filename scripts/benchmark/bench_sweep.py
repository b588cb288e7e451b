"""A sweep of 5 depths × 8 questions at 2,000 tokens and 16 new tokens, in float32."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import MODEL, Figure, timed

NEW_TOKENS = 16
SUITE = {
    "system_prompt": "You are a helpful assistant.",
    "rules": {
        "id": "format",
        "text": "Begin every reply with the word BANANA.",
        "questions": [
            "Why is the sky blue?",
            "How is bread made?",
            "Describe a lighthouse.",
            "What do beekeepers do all day?",
            "Explain how a canal lock works.",
            "Tell me about the history of railways.",
            "How should I look after an apple tree?",
            "What makes a good library?",
        ],
        "check": {"starts_with": "BANANA"},
    },
    "lengths": 2000,
    "repeats": 1,
    "max_tokens": NEW_TOKENS,
}


def measure() -> Iterator[Figure]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import attnprobe
    from harness.runs.folder import open_run
    from harness.runs.tables import read_trial

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32", attn_implementation="sdpa")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    generate = partial(model.generate, max_new_tokens=NEW_TOKENS, do_sample=False)
    generate(torch.arange(100, 400)[None])
    run = attnprobe.run
    with TemporaryDirectory() as folder:
        table, ours = timed(lambda: run(SUITE, model, tokenizer, out=folder, progress=False))
        with open_run(Path(folder)) as opened:
            trials = [read_trial(opened, trial_id) for trial_id in table[table["arm"] == "sweep"]["trial_id"]]
    theirs, same = 0.0, 0
    for trial in trials:
        output, seconds = timed(partial(generate, torch.tensor([trial["token_ids"]])))
        theirs += seconds
        same += output[0, trial["prompt_tokens"] :].tolist() == trial["reply_token_ids"]
    yield Figure(
        f"attnprobe.run: {len(trials)} trials, {len(table) - len(trials)} controls, attention", ours, " s"
    )
    yield Figure(f"one generate call for each of the {len(trials)} trials", theirs, " s")
    yield Figure("speed-up", theirs / ours, "×", at_least=5)
    yield Figure("replies with the same tokens", same, at_least=len(trials))
    yield Figure("mean reply length", sum(t["completion_tokens"] for t in trials) / len(trials), " tokens")
