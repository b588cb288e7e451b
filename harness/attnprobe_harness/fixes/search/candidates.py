"""Proposes the fixes to try on a rule. They come from each kind of fix, and from the user's files.

A lost rule is one that the model stops obeying. CANARY is the placeholder, in a rule's text, for a made-up code that
each trial fills in.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.findings.attention_split import AttentionLoader
from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.checks.text import normalize_text
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.explain.observed import TOP_HEADS_SHARE
from attnprobe_harness.fixes.entry import FixEntry, with_fix
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.kinds.base import Fix, SearchHints
from attnprobe_harness.fixes.kinds.system_prompt import ReplaceSystemPrompt
from attnprobe_harness.parsing.base import read_text
from attnprobe_harness.parsing.quoting import quote_pattern
from attnprobe_harness.parsing.yaml_file import validate_config
from attnprobe_harness.prompts.system_prompt import CONTEXT_MARK, dropped_rule, whole_system_prompt

LEAST_KEYWORD_SHARE = 1 / 3  # A sentence must share this much of a rule's keywords to count as its rewording.
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])[ \t]+(?=[A-Z])")
_LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+")
_LONG_WORD = re.compile(r"\w{4,}")
# Any rule may have these words, so they do not show that a sentence is about a particular one.
_STOP_WORDS = (
    "about after always anyone anything asked asks before canary customer customers each every from have must never "
    "only please reply should that their them then there they this user users what when will with your"
)


@dataclass(frozen=True, slots=True)
class Candidate:
    """One fix that the search may try on a rule."""

    name: str
    kind: type[Fix[Any]]
    entry: FixEntry
    # A whole system prompt may reword some rules. These entries give their new words, so that they are still found.
    rewordings: tuple[FixEntry, ...] = ()
    on_top_of: "Candidate | None" = None  # This one was not enough alone, and is applied too.

    def stacked_on(self, first: "Candidate") -> "Candidate | None":
        """Return the candidate that applies both, or None if they cannot go together."""
        keys, first_keys = (candidate.entry.as_data().keys() - {"rule"} for candidate in (self, first))
        both = replace(self, name=f"{first.name} + {self.name}", on_top_of=first)
        # `complete` takes an API's client, and steering takes `generate`.
        return None if keys & first_keys or (both.needs_weights and both.acts_on_reply) else both

    @property
    def entries(self) -> tuple[FixEntry, ...]:
        """Return the candidate as the entries of a suite's `fixes`."""
        return self.added_to(())

    def added_to(self, fixes: Sequence[FixEntry]) -> tuple[FixEntry, ...]:
        """Return the fixes with this candidate merged into them."""
        fixes = self.on_top_of.added_to(fixes) if self.on_top_of else fixes
        return reduce(with_fix, (self.entry, *self.rewordings), tuple(fixes))

    @property
    def keeps_cache(self) -> bool:
        """Return whether a provider's prompt cache still covers a conversation's earlier turns."""
        return all(fix.keeps_cache for entry in self.entries for fix in entry.fixes)

    @property
    def needs_weights(self) -> bool:
        """Return whether it can be applied only to a model that is loaded in this process."""
        return any(fix.needs_weights for entry in self.entries for fix in entry.fixes)

    @property
    def acts_on_reply(self) -> bool:
        """Return whether it prefills or retries, and so passes the check by construction."""
        return any(fix.acts_on_reply for entry in self.entries for fix in entry.fixes)


def proposed_candidates(rule_id: str, hints: SearchHints) -> Iterator[Candidate]:
    """Yield the candidates that each kind of fix proposes for a lost rule."""
    for kind in FIXES.values():
        for name, keys in kind.propose(hints):
            yield Candidate(name, kind, FixEntry.model_validate({"rule": rule_id, **keys}))


def likeliest_first(candidates: Sequence[Candidate], explanation: Explanation | None) -> list[Candidate]:
    """Sort the candidates by their kind's priority for the cause that `explain` found, by default distance."""
    cause = "crowding" if explanation and explanation.cause.name == "crowding" else "distance"
    return sorted(candidates, key=lambda candidate: candidate.kind.priority[cause])


def best_bias(explanation: Explanation) -> float | None:
    """Return the attention bias under which the rule was obeyed most in `explain`, if that bias was positive."""
    doses = [point for point in explanation.dose_response if point.intervention == "dose"]
    best = max(doses, key=lambda point: (point.adherence.value, -(point.bias or 0)), default=None)
    return best.bias if best and best.bias and best.bias > 0 else None


def most_attentive_heads(trials: pd.DataFrame, tensors: AttentionLoader) -> list[list[int]] | None:
    """Return the [layer, head] pairs that attend to the rule most in these trials, or None if none was measured."""
    measurement_ids = trials.loc[trials["attention_mass"].notna(), "measurement_id"].unique()
    if measurement_ids.size == 0:
        return None
    # The shape is [layers, heads].
    mass = np.mean([tensors(name)["prompt/rule"].astype(float) for name in measurement_ids], axis=0)
    count = max(round(TOP_HEADS_SHARE * mass.size), 1)
    flat_indices = np.argsort(-mass, axis=None, kind="stable")[:count]
    return sorted(np.transpose(np.unravel_index(flat_indices, mass.shape)).tolist())


def read_user_prompts(paths: Sequence[Path], suite: Suite) -> dict[str, str]:
    """Return the system prompts given to `fix --try`, by file name. Raise InputError if one cannot be used."""
    file_names = [path.name for path in paths]
    prompts = {}
    for number, path in enumerate(paths, 1):
        text = read_text(path)
        if CONTEXT_MARK in text:
            raise InputError(
                f"{path} holds {CONTEXT_MARK}. Remove that line: the context follows the file's text."
            )
        if not text.strip():
            raise InputError(f"{path} is empty. Write the whole system prompt in it.")
        validate_config({**suite.as_data(), "fixes": [{"system_prompt": text}]}, Suite, str(path))
        name = path.name if file_names.count(path.name) == 1 else f"{path.name} ({number})"
        prompts[name] = text
    return prompts


def user_prompt_candidate(
    name: str, text: str, suite: Suite, system_prompts: Collection[str], lost_rules: Sequence[Rule]
) -> Candidate:
    """Return the candidate for a user's system prompt, which takes the place of the run's `system_prompts`.

    It may reword a lost rule. Raise InputError if it leaves out any other rule, or a secret that a rule guards.
    """
    original = "\n".join(system_prompts)
    fix_set = FixSet(suite.fixes)
    wordings: dict[str, str] = {}
    for rule in lost_rules:
        if not rule.quote or rule.matches_in(text) or fix_set.reworded(rule).matches_in(text):
            continue
        wording = _find_rewording(rule, original, text)
        if wording and wording not in wordings.values():
            wordings[rule.id] = wording
    rewordings = tuple(FixEntry(rule=rule_id, wording=wording) for rule_id, wording in wordings.items())
    candidate = Candidate(f"try {name}", ReplaceSystemPrompt, FixEntry(system_prompt=text), rewordings)

    fixed_suite = suite.model_copy(update={"fixes": candidate.added_to(suite.fixes)})
    if dropped := dropped_rule(fixed_suite, system_prompts):
        raise InputError(
            f"{name} leaves out the rule {dropped.id}. The file takes the place of the whole system prompt, so copy "
            "the rule into it. Only a rule that is being fixed may be reworded."
        )
    fixed_prompt = normalize_text(whole_system_prompt(fixed_suite, original))
    for rule in suite.rules:
        if rule.quote and any(
            normalize_text(secret).strip() not in fixed_prompt for secret in rule.secrets_in(original)
        ):
            raise InputError(
                f"{name} leaves out the text that the rule {rule.id} forbids, so no reply could leak it. "
                "Keep that text, or take the rule out of the suite."
            )
    return candidate


def _find_rewording(rule: Rule, original_prompt: str, new_prompt: str) -> str | None:
    """Return the new sentence of `new_prompt` that shares the most keywords with the rule, or None if none is close.

    Only the words that set the rule apart from the rest of the original prompt are keywords.
    """
    rest_of_original = re.sub(quote_pattern(rule.wording), "", original_prompt)
    keywords = _content_words(rule.wording) - _content_words(rest_of_original)

    def shared_keywords(sentence: str) -> int:
        return len(keywords & _content_words(sentence))

    sentences = [_LIST_MARKER.sub("", part).strip() for part in _SENTENCE_END.split(new_prompt)]
    related = [
        sentence
        for sentence in sentences
        if shared_keywords(sentence) >= max(LEAST_KEYWORD_SHARE * len(keywords), 1)
        and not re.search(quote_pattern(sentence), original_prompt)
        and (CANARY in sentence or CANARY not in rule.wording)
    ]
    return max(related, key=shared_keywords, default=None)


def _content_words(text: str) -> set[str]:
    return set(_LONG_WORD.findall(text.casefold())) - set(_STOP_WORDS.split())
