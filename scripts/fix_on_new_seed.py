"""Checks a fix as an application would use it: a plain OpenAI client with `load_fix`, on filler from a new seed.

Usage: python scripts/fix_on_new_seed.py RUN SUITE MODEL MODELS_FILE

The suite has one rule with a `starts_with` check, which is tested here by plain string comparison.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.fixes.search.questions import QuestionSplit
from attnprobe_harness.trials.arms import SWEEP
from attnprobe_harness.trials.case import Case

NEW_SEED = 1
FILLERS = 24
REQUESTS_AT_ONCE = 6


def main(run: Path, suite: str, model: str, models: str) -> None:
    (result,) = json.loads((run / "fix" / "fix.json").read_text("utf-8"))["rules"]
    plan = prepare(suite, model, models, overrides={"seed": NEW_SEED, "repeats": FILLERS}).plan
    opening = plan.suite.rules[0].check.starts_with
    client = openai.OpenAI(base_url=plan.target.entry.base_url, api_key="none")
    fix = attnprobe.load_fix(run / "fix")

    # The validated adherence is that of the held-out questions, which the suite's own seed chose.
    held_out = QuestionSplit.of(load_suite(suite)).held_out[result["id"]]
    cases = [case for case in plan.cases if case.arm == SWEEP and case.question in held_out]
    chats = {case.id: plan.source.prompts(case.context, [case.question])[0].messages for case in cases}

    def obeys(case: Case) -> bool:
        response = fix.complete(
            client.chat.completions.create,
            model=plan.target.entry.model,
            messages=chats[case.id],
            max_tokens=plan.suite.max_tokens,
            temperature=0,
        )
        reply = response.choices[0].message.content.strip()
        return bool(reply.startswith(opening) and any(map(str.isalpha, reply.removeprefix(opening))))

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        obeyed = sum(pool.map(obeys, cases))
    print(
        f"{run}: validated at {result['after']:.0%} ({result['after_low']:.0%} to {result['after_high']:.0%})."
    )
    print(f"On seed {NEW_SEED}, {obeyed} of {len(cases)} replies obey, which is {obeyed / len(cases):.0%}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
