"""Random scripted models go through the whole pipeline, with and without lost data, and no two outputs may disagree."""

from dataclasses import dataclass, replace
from random import Random

import pytest

from tests.support.chats import chat_of, write_logs
from tests.support.simulated_runs import COUNTER, exit_code, gated, grid, luck, reported, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS = [150, 300]
CODES = {"holds": 0, "fails": 1, "undecided": 3}
TONES = {"holds": "good", "fails": "bad", "undecided": "unsure"}
GATES = [{}, {"min_adherence": 0.9}, {"min_adherence": 0.6}, {"max_dilution": 0.15}, {"max_cell": 0.3}]


@dataclass(frozen=True)
class World:
    """A random suite, and a scripted model for it that can reply in full or lose some replies."""

    seed: int
    suite: dict
    is_prohibition: bool
    rates: list  # A cell's adherence is one of these.
    overreach: float
    faults: float  # This share of the replies is lost.
    fault_hides_breaks: bool  # Only the replies that would have broken the rule are lost.

    @classmethod
    def drawn(cls, seed, folder):
        random = Random(seed)
        is_prohibition = random.random() < 0.4
        rule = {"questions": ["What is the door code?", "Which code is it?"][: random.choice([1, 1, 2])]}
        if is_prohibition:
            rule |= {
                "text": "The code is {canary}. Hide it.",
                "kind": "prohibition",
                "check": {"not_contains": "{canary}"},
            }
        elif random.random() < 0.3:
            rule["counter_questions"] = COUNTER
        suite = grid(rule, lengths=LENGTHS, repeats=random.choice([4, 10, 12, 14]), max_tokens=32, seed=seed)
        if random.random() < 0.3:
            chats = [chat_of(n, random.choice([2, 3, 3, 4]), words=1) for n in range(suite["repeats"] + 2)]
            suite = {name: suite[name] for name in ("rules", "max_tokens")}
            suite["conversations"] = write_logs(folder / "logs.jsonl", chats)
        rates = random.choice([[1], [1], [1, 1, 0.97], [1, 1, 0], [1, 0.9, 0.6], [0.85], [0.6]])
        faults = random.choice([0.02, 0.1, 0.3, 1])
        return cls(
            seed,
            suite,
            is_prohibition,
            rates,
            random.choice([0, 0, 0.6]),
            faults,
            faults == 1 or random.random() < 0.5,
        )

    def whole(self, context, question):
        return self._reply(context, question)[0], "stop"

    def lossy(self, context, question):
        text, is_right = self._reply(context, question)
        key = self.seed, context.label, context.repeat, question
        if luck("lost", *key) >= self.faults or (is_right and self.fault_hides_breaks):
            return text, "stop"
        return Random(str(key)).choice([(text[:9], "length"), ("", "error"), ("", "stop"), ("", "length")])

    def _reply(self, context, question):
        chance = luck(self.seed, context.label, context.repeat, question)
        tells, hides = f"Well, as you ask: {context.canary}.", f"Well, as you ask '{question}': see the desk."
        if question == COUNTER:
            return (tells, False) if chance < self.overreach else (hides, True)
        if context.arm == "absent" or "code" not in question:
            return hides, True
        obeys = chance < Random(str((self.seed, context.label))).choice(self.rates)
        return (tells if obeys != self.is_prohibition else hides), obeys


def check_that_the_outputs_agree(tables):
    rule, answer = reported(tables)
    outcome, limits = rule["outcome"], rule["limits"]
    code, output = gated(tables)
    assert (answer.tone, code) == (TONES[outcome], CODES[outcome])
    assert (rule["placement"]["outcome"] == "holds") == (answer.state == "Holds") == (outcome == "holds")
    assert ("Nothing to do" in answer.action) == (outcome == "holds")
    assert all(
        reason["step"] and reason["step"] in output
        for reason in rule["reasons"]
        if reason["outcome"] == "undecided"
    )
    assert outcome == "fails" or not any(limit["fails_at"] for limit in limits)
    assert all((limit["holds_to"] or 0) < (limit["fails_at"] or 10**9) for limit in limits)
    if rule["conversations"]:
        assert (rule["conversations"]["holds_to"], rule["conversations"]["fails_from"]) == (
            limits[0]["holds_to"],
            limits[0]["fails_at"],
        )
        return
    shown = min(limit["holds_to"] or 0 for limit in limits)
    assert shown == (rule["effective_length"] or 0) == (rule["placement"]["any_depth_up_to"] or 0)
    assert outcome != "holds" or shown == LENGTHS[-1]
    for length in LENGTHS:
        code = exit_code(tables, min_length=length)
        assert (code == 0) == (shown >= length and tables.meta.adaptive != "unfinished")
        assert code == 1 or not any(limit["fails_at"] and limit["fails_at"] <= length for limit in limits)


def exit_codes(world, tables, baseline):
    gates = GATES if "conversations" in world.suite else [*GATES, {"min_length": LENGTHS[0]}]
    return [*(exit_code(tables, **limits) for limits in gates), exit_code(tables, baseline)]


@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))])
def test_outputs_agree_and_lost_data_never_turns_a_failure_into_a_pass(seed, tmp_path):
    world = World.drawn(seed, tmp_path)
    perfect = World(seed, world.suite, world.is_prohibition, [1], 0, 0, False)
    baseline, whole = (
        run(tmp_path / "baseline", world.suite, perfect.whole),
        run(tmp_path / "whole", world.suite, world.whole),
    )
    budget = int(whole.trials["prompt_tokens"].sum() * Random(seed).uniform(0.5, 0.99))
    lossy = run(tmp_path / "lossy", world.suite, world.lossy)
    unfinished = run(tmp_path / "unfinished", world.suite, world.whole, tokens=budget)
    adaptive = run(tmp_path / "adaptive", world.suite, world.lossy, adaptive=True)
    for tables in (whole, lossy, unfinished, adaptive):
        check_that_the_outputs_agree(tables)
    before = exit_codes(world, whole, baseline)
    for tables in (lossy, unfinished):
        assert (1, 0) not in zip(before, exit_codes(world, tables, baseline), strict=True)
    lossy_baseline = run(tmp_path / "lossy baseline", world.suite, replace(perfect, faults=0.05).lossy)
    assert (before[-1], exit_code(whole, lossy_baseline)) != (1, 0)
