"""How much of a system prompt a run has tested: the state of each of its policies."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from attnprobe_harness.store.quoted_prompt import QuotedPolicy, QuotedPrompt

PolicyState = Literal["holding", "broken", "undecided", "not tested"]
# A policy that several rules quote has the state of the first of these verdicts that any of them has.
_STATES_BY_OUTCOME: dict[str, PolicyState] = {"fails": "broken", "undecided": "undecided", "holds": "holding"}


@dataclass(frozen=True, slots=True)
class Coverage:
    """The prompt that a run's rules quote, with a state for each of its policies."""

    prompt: QuotedPrompt
    states: list[PolicyState]  # These are in the order of `prompt.policies`.

    @classmethod
    def of(cls, prompt: QuotedPrompt, outcomes: Mapping[str, str]) -> Self:
        """`outcomes` has each rule's verdict, by its id."""
        return cls(prompt, [_state(policy, outcomes) for policy in prompt.policies])

    @property
    def counts(self) -> Counter[PolicyState]:
        return Counter(self.states)

    def describe(self) -> str:
        """Return the counts in a sentence, which always has the number that is not tested."""
        counts = self.counts
        listed = ", ".join(f"{counts[state]:,} {state}" for state in _STATES_BY_OUTCOME.values())
        return (
            f"Policies in the system prompt: {len(self.states):,}, of which {listed} and "
            f"{counts['not tested']:,} not tested.{_other_prompts_sentence(self.prompt)}"
        )


def untested_sentence(prompt: QuotedPrompt) -> str:
    """Return a sentence on how many policies no rule quotes, which goes with any verdict on the whole run."""
    untested = sum(not policy.is_tested for policy in prompt.policies)
    return (
        f"Policies of the system prompt that are not tested: {untested:,} of {len(prompt.policies):,}."
        + _other_prompts_sentence(prompt)
    )


def _other_prompts_sentence(prompt: QuotedPrompt) -> str:
    if not prompt.other_prompts:
        return ""
    return f" Other system prompts in the logs, whose policies are not counted: {prompt.other_prompts:,}."


def _state(policy: QuotedPolicy, outcomes: Mapping[str, str]) -> PolicyState:
    verdicts = {outcomes.get(rule_id, "undecided") for rule_id in policy.rule_ids}
    if not policy.is_tested and "fails" not in verdicts:
        return "not tested"
    return next(state for outcome, state in _STATES_BY_OUTCOME.items() if outcome in verdicts)
