"""A drafted suite: its rules, its other keys, and what it still needs before it can run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from attnprobe_harness.drafting.drafted_rule import DraftedRule
from attnprobe_harness.drafting.rule_ids import rule_ids
from attnprobe_harness.drafting.source import DraftSource
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import first_few
from attnprobe_harness.parsing.policies import find_policies
from attnprobe_harness.parsing.quoting import find_quote

MAX_POLICIES = 1000
# Few texts take more tokens than this gives, so the shorter length has room for filler.
CHARACTERS_PER_TOKEN = 2
SHORTEST_LENGTH = 2000
REPEATED = "The prompt holds these words more than once, and a rule's quote must be in one place."


@dataclass(frozen=True, slots=True)
class Draft:
    """The policies of a system prompt, each as a rule or with the reason why it is left out."""

    source: DraftSource
    policies: list[DraftedRule]
    judge: str | None = None

    @classmethod
    def of(cls, source: DraftSource) -> Self:
        """Return the draft in which a judge checks each policy. Raises InputError if there is none, or too many."""
        policies = find_policies(source.prompt)
        if len(policies) > MAX_POLICIES:
            raise InputError(
                f"The prompt in {source.path} has {len(policies):,} policies, and the limit is {MAX_POLICIES:,}."
            )
        draft = cls(
            source,
            [
                DraftedRule.judged(rule_id, policy, source)
                if len(find_quote(policy.text, source.prompt)) == 1
                else DraftedRule(rule_id, policy, keys=None, comment=REPEATED)
                for rule_id, policy in zip(rule_ids(policies), policies, strict=True)
            ],
        )
        if not draft.rules:
            why = REPEATED if policies else "Headings and code blocks are none."
            raise InputError(f"The prompt in {source.path} has no policy to make a rule of. {why}")
        return draft

    @property
    def rules(self) -> list[DraftedRule]:
        return [rule for rule in self.policies if rule.keys is not None]

    @property
    def judged_rules(self) -> list[DraftedRule]:
        return [rule for rule in self.rules if rule.needs_judge]

    def settings(self, source_path: str) -> dict[str, Any]:
        """Return the suite's keys other than `rules`, with the source file at that path."""
        judge = {"judge": self.judge} if self.judge and self.judged_rules else {}
        if self.source.is_logs:
            return {"conversations": {"file": source_path}, **judge}
        length = SHORTEST_LENGTH
        while length < len(self.source.prompt) / CHARACTERS_PER_TOKEN:
            length *= 2
        lengths = [f"{tokens // 1000}k" for tokens in (length, 2 * length)]
        return {"system_prompt": {"file": source_path}, "moves": "none", "lengths": lengths, **judge}

    def as_data(self) -> dict[str, Any]:
        """Return the suite as a dict that `attnprobe.run` takes."""
        return {
            **self.settings(str(self.source.path.absolute())),
            "rules": [rule.as_data() for rule in self.rules],
        }

    def describe(self) -> str:
        """Return the number of rules with each kind of check, in a sentence or two."""
        judged = len(self.judged_rules)
        sentence = (
            f"Rules: {len(self.rules):,}, of which {len(self.rules) - judged:,} with a mechanical check "
            f"and {judged:,} with a judge's."
        )
        if left_out := len(self.policies) - len(self.rules):
            sentence += f" Policies that are left out, and stand in the file as comments: {left_out:,}."
        return sentence

    def needs(self) -> Iterator[str]:
        """Yield a sentence for each thing that the suite needs before it can run."""
        unasked = [rule.id for rule in self.rules if "questions" not in (rule.keys or {})]
        if unasked and not self.source.is_logs:
            listed = first_few(unasked)
            yield (
                f"Questions for {len(unasked):,} of its rules ({listed}): what a user might say that puts the "
                "policy to the test. Write them, or draft again with --writer MODEL, or from your logs."
            )
        if self.judged_rules and not self.judge:
            yield (
                "A judge, which is a model that reads each reply: pass --judge MODEL to `attnprobe run`. Or give some "
                "rules a mechanical check, as the file shows, and run those alone with --skip-judged."
            )

    def notes(self) -> Iterator[str]:
        """Yield what else a user should know before running it."""
        yield from self.source.notes
        if any("written_by" in (rule.keys or {}) for rule in self.rules):
            yield "A model wrote these rules, and can be wrong. Read each one, and then remove its written_by."
        if self.judged_rules and self.source.logged_replies:
            yield (
                "A judge reads every logged reply once for each rule, which is up to "
                f"{self.source.logged_replies * len(self.rules):,} requests. `attnprobe plan` gives their cost."
            )
