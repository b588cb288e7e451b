"""`--adaptive` from a suite to its limits, on a scripted model: 6 lengths × 5 depths × 30 repeats, 10 seeds a row.

The lengths are 4k to 128k divided by 40, which leaves the shares of the sweep's tokens as they are.
"""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measuring import Figure

sys.path.append(str(Path(__file__).parents[2]))
SCALE, SEEDS = 25, 10
SHARES = {8: 5, 16: 10, 32: 21, 64: 40, math.inf: 50}  # of a plain Wald test, by where the middle depth fails


def _sweep(plan: Any, world: Any, seed: int) -> tuple[float, list[str]]:
    """The share of the grid's prompt tokens that it took, and how each depth's limit came out."""
    from attnprobe_harness.analysis.findings.rule import run_findings
    from attnprobe_harness.store.folder import open_run
    from attnprobe_harness.store.tables import read_tables
    from tests.support.sweeps import run_plan

    contexts = {(case.context.label, case.context.canary): case.context for case in plan.cases}

    def script(request: Any) -> tuple[str, str]:
        code = re.search(r"[A-Z]{2}\d{4}", request.prompt.messages[0]["content"])
        if code is None:
            return "No idea.", "stop"
        context, question = contexts[request.label, code[0]], request.prompt.messages[-1]["content"]
        length = context.cell.length and context.cell.length // SCALE
        return code[0] if world.obeys(
            seed, length, context.cell.depth, context.repeat, question
        ) else "No idea.", "stop"

    plan.target.backend.script = script
    with TemporaryDirectory() as folder, open_run(Path(folder), create=True) as run:
        run.database.execute("PRAGMA synchronous = OFF")
        run_plan(plan, run)
        tables = replace(read_tables(run), tensors=None)
    outcomes = []
    for limit in run_findings(tables)[0].limits:
        found, (holds, fails) = (
            [at and at // SCALE for at in (limit.holds_to, limit.fails_at)],
            world.limit(limit.depth),
        )
        wrong = (found[0] or 0) > (holds or 0) or (found[1] or math.inf) < (fails or math.inf)
        outcomes.append("right" if found == [holds, fails] else "wrong" if wrong else "undecided")
    grid = sum(case.context.length for case in plan.cases if case.arm == "sweep")
    return tables.trials.query("arm != 'baseline'")["prompt_tokens"].sum() / grid, outcomes


def measure() -> Iterator[Figure]:
    from attnprobe_harness.config.suite import load_suite
    from attnprobe_harness.runs.plan import Plan
    from tests.support.simulated_limits import DEPTHS, LENGTHS, World
    from tests.support.sweeps import scripted_target

    def plan(questions: list[str]) -> Plan:
        rule = {
            "id": "code",
            "text": "The code is {canary}.",
            "questions": questions,
            "check": {"contains": "{canary}"},
        }
        grid = {"lengths": [length * SCALE for length in LENGTHS], "depths": DEPTHS, "repeats": 30}
        return Plan(load_suite({"rules": [rule], **grid}), scripted_target(), adaptive=True)

    one, three = plan(["Code?"]), plan(["Code?", "Which code?", "The code, please."])
    rows = [
        (f"fails at {at}k" if at < math.inf else "never fails", one, World(at), most)
        for at, most in SHARES.items()
    ]
    rows += [
        ("fails at 32k, a baseline of 95%", one, World(32, baseline=0.95), SHARES[32]),
        ("correlated questions", three, World(16, correlated=True), math.inf),
        ("a rule that recovers", one, World(16, recovers=True), math.inf),
    ]
    for name, planned, world, most in rows:
        shares, outcomes = zip(*(_sweep(planned, world, seed) for seed in range(SEEDS)), strict=True)
        counts = Counter(outcome for own in outcomes for outcome in own)
        yield Figure(f"{name}: share of the tokens", 100 * sum(shares) / SEEDS, "%", at_most=most)
        yield Figure(
            f"  limits right ({counts['wrong']} wrong, {counts['undecided']} undecided)",
            100 * counts["right"] / counts.total(),
            "%",
            at_least=98,
        )
