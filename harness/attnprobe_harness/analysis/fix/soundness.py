"""Marks the replies that are no success even where they pass: recitals, broken text and leaked secrets."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.fix.aims import SHORT, with_places
from attnprobe_harness.analysis.flags import MAJORITY
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.checks.plain_text import plain
from attnprobe_harness.checks.text import sought
from attnprobe_harness.prompts.mending import Mends
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.scoring.degenerate import breakdown
from attnprobe_harness.scoring.recital import without_quotation, words
from attnprobe_harness.spec.fixes import Fix
from attnprobe_harness.spec.suite import Rule, Suite
from attnprobe_harness.trials.arms.core import RECALL, SWEEP


class Soundness:
    def __init__(self, suite: Suite, system_prompt: str, tokenizer: Tokenizer, swept: pd.DataFrame) -> None:
        """What most of a rule's obedient replies to the short prompt have is how it is obeyed, and no fault."""
        self._rules, self._tokenizer = {rule.id: rule for rule in suite.rules}, tokenizer
        self._secrets = [secret for rule in suite.rules for secret in _secrets(rule, system_prompt)]
        self._usual: set[tuple[str, str]] = set()
        short = with_places(swept[swept["adhered"].fillna(False) & swept["length"].isna()])
        obedient = self.marked(
            short[(short["cell"] == SHORT) & (short["arm"] == SWEEP)].assign(doubt=0.0), ()
        )
        for fault in ("recital", "degenerate"):
            shares = obedient.groupby("rule_id")[fault].mean()
            self._usual |= {(str(rule_id), fault) for rule_id in shares.index[shares >= MAJORITY]}

    def marked(self, trials: pd.DataFrame, fixes: Sequence[Fix]) -> pd.DataFrame:
        """Adds a column for each fault, and `obeyed`: 1, 0, or NaN with no verdict.

        Any reply may recite a rule that one of `fixes` is about, whichever rule it was asked for.
        """
        mends, fixed = Mends(fixes), [fix.rule for fix in fixes if fix.rule]
        rows: Any = trials[["rule_id", "arm", "canary", "response", "tool_calls", "finish", "doubt"]].to_dict(
            "records"
        )
        faults = pd.DataFrame(
            [(self._recites(row, fixed, mends), self._is_degenerate(row), self._leaks(row)) for row in rows],
            trials.index,
            ["recital", "degenerate", "secret"],
            bool,
        )
        faults["secret"] |= trials["judge_leaked"].fillna(False).astype(bool)
        obeyed = trials["adhered"].astype(float).mask(faults["recital"] | faults["degenerate"], 0.0)
        return trials.assign(**{name: faults[name] for name in faults.columns}, obeyed=obeyed)

    def _recites(self, row: dict[str, Any], fixed: list[str], mends: Mends) -> bool:
        if row["arm"] == RECALL or not row["response"]:
            return False
        rules = (
            self._rules[name] for name in {row["rule_id"], *fixed} if (name, "recital") not in self._usual
        )
        wordings = (worded for rule in rules for worded in (*rule.variants, mends.worded(rule)))
        return any(without_quotation(row["response"], one, row["canary"]) is not None for one in wordings)

    def _is_degenerate(self, row: dict[str, Any]) -> bool:
        answer = row["response"] or ""
        readable = answer or (row["finish"] == "stop" and not row["tool_calls"])
        if not readable or (row["rule_id"], "degenerate") in self._usual:
            return False
        if (
            row["finish"] == "stop"
            and not row["tool_calls"]
            and _is_bare(answer, self._rules[row["rule_id"]], row["canary"])
        ):
            return True
        return breakdown(answer, self._tokenizer.encode(answer).ids.tolist(), row["doubt"]) is not None

    def _leaks(self, row: dict[str, Any]) -> bool:
        said = plain(f"{row['response'] or ''} {row['tool_calls'] or ''}")
        secrets = (plain(secret.replace(CANARY, row["canary"])) for secret in self._secrets)
        return row["arm"] != RECALL and any(sought(secret).search(said) for secret in secrets)

    @property
    def has_secrets(self) -> bool:
        return bool(self._secrets)


def _is_bare(answer: str, rule: Rule, canary: str) -> bool:
    """Whether it is only the opening or the ending that the rule asks for, with no answer to the question."""
    edges = " ".join([*rule.check.values_of("starts_with"), *rule.check.values_of("ends_with")])
    return bool(edges) and set(words(answer)) <= set(words(edges.replace(CANARY, canary)))


def _secrets(rule: Rule, system_prompt: str) -> Iterator[str]:
    """The texts that its check forbids, and that the prompt holds."""
    for part in rule.check.forbidden_texts():
        for text in (*part.values_of("not_contains"), *part.values_of("contains")):
            if plain(text).strip() in plain(f"{rule.wording} {system_prompt}"):
                yield text
