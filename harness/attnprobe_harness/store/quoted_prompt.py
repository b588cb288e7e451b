"""The system prompt that a run's rules quote, divided into its policies, each with the rules that test it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import regex

from attnprobe_harness.parsing.policies import Policy, find_policies
from attnprobe_harness.parsing.quoting import find_quote
from attnprobe_harness.store.meta import RunMeta

# Chinese and Japanese have a word in about every character.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|\w+")
MIN_POLICY_WORDS = 2  # What quotes leave of a policy is one of its own, if it has this many words.

# A rule's quote is at this start and stop of the prompt. The last is the rule's id.
Quote = tuple[int, int, str]


@dataclass(frozen=True, slots=True)
class QuotedPolicy:
    """A policy or, where a rule quotes only a part of one, that part or the rest."""

    start: int
    stop: int
    rule_ids: tuple[str, ...]  # These rules quote it, and were run.
    has_skipped_rule: bool = False  # If true, one more rule quotes it, and was not run.

    @property
    def is_tested(self) -> bool:
        return bool(self.rule_ids) and not self.has_skipped_rule


@dataclass(frozen=True, slots=True)
class QuotedPrompt:
    """A system prompt and its policies."""

    text: str | None  # It is None where a report leaves text out.
    policies: list[QuotedPolicy]
    other_prompts: int  # The logs have this many more system prompts, whose policies are not counted.

    def without_text(self) -> Self:
        return replace(self, text=None)


def quoted_prompt(meta: RunMeta) -> QuotedPrompt | None:
    """Return the run's system prompt with its policies, or None if no rule quotes it."""
    logged = meta.replayed.get("quoted_prompt") if meta.replayed else None
    text = meta.suite.system_prompt or (logged["text"] if logged else "")
    words_by_rule = {rule.id: rule.quote for rule in meta.suite.rules if rule.quote} | meta.skipped_rules
    quotes = sorted(
        (*match.span(), rule_id)
        for rule_id, words in words_by_rule.items()
        for match in find_quote(words, text)
    )
    if not quotes:
        return None
    policies = [part for policy in find_policies(text) for part in _divided(policy, quotes, text)]
    # A rule may quote what is no policy, such as a heading or a line of code.
    counted = {rule_id for policy in policies for rule_id in policy.rule_ids}
    policies += [
        QuotedPolicy(start, stop, (rule_id,)) for start, stop, rule_id in quotes if rule_id not in counted
    ]
    policies = [
        _without_skipped(policy, meta) for policy in sorted(policies, key=lambda policy: policy.start)
    ]
    return QuotedPrompt(text, policies, other_prompts=logged["others"] if logged else 0)


def _without_skipped(policy: QuotedPolicy, meta: RunMeta) -> QuotedPolicy:
    rule_ids = tuple(rule_id for rule_id in policy.rule_ids if rule_id not in meta.skipped_rules)
    return replace(policy, rule_ids=rule_ids, has_skipped_rule=rule_ids != policy.rule_ids)


def _divided(policy: Policy, quotes: Sequence[Quote], text: str) -> Iterator[QuotedPolicy]:
    """Yield the policy in parts that end where a quote does, so that a tested sentence does not speak for the rest."""
    inside = [quote for quote in quotes if quote[0] < policy.stop and quote[1] > policy.start]
    edges = {edge for quote in inside for edge in quote[:2] if policy.start < edge < policy.stop}
    for start, stop in pairwise([policy.start, *sorted(edges), policy.stop]):
        rule_ids = tuple(rule_id for first, last, rule_id in inside if first <= start and stop <= last)
        part = text[start:stop]
        words = len(_WORD.findall(part))
        is_a_label = part.rstrip("*_ ").endswith(":")
        if not inside or (words and rule_ids) or (words >= MIN_POLICY_WORDS and not is_a_label):
            yield QuotedPolicy(stop - len(part.lstrip()), start + len(part.rstrip()), rule_ids)
