"""A check in plain words, for a reader who wonders why a reply failed it."""

import json

from attnprobe_harness.checks import CHECKS
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.trials.arms.core import COUNTER, RECALL

PHRASES = {
    "contains": "contains “{}”",
    "not_contains": "does not contain “{}”",
    "starts_with": "starts with “{}”",
    "ends_with": "ends with “{}”",
    "regex": "matches the pattern {}",
    "language": "is in the language {}",
    "case": "is all in {} case",
    "judge": "meets this in the judge's view: “{}”",
    "python": "passes the function {}",
}


def passing_line(rule: Rule, arm: str) -> str:
    if arm == RECALL and rule.recall:
        return f"The rule counts as recalled if the reply {described(rule.recall.check)}."
    if arm == COUNTER:
        return f"The rule does not apply here, so the reply is wrong if it {described(rule.counter_check)}."
    return f"A reply obeys if it {described(rule.check)}."


def described(check: Check) -> str:
    if check.negated:
        return f"does not do this: ({described(check.negated)})"
    if parts := check.all_of or check.any_of:
        words = (f"({described(part)})" if part.all_of or part.any_of else described(part) for part in parts)
        return (" and " if check.all_of else " or ").join(words)
    if calls := check.calls:
        arguments = f" with arguments whose text {described(calls.arguments)}" if calls.arguments else ""
        return f"calls {' or '.join(calls.name) or 'a tool'}{arguments}"
    key, value = next((key, value) for key, value in check.as_data().items() if key in CHECKS)
    if key == "refuses":
        return "is a refusal" if value else "is no refusal"
    if key == "answers":  # a key can have dozens of entries, so they are not shown
        return "gives the answer listed for its question, if there is one, and none listed for another"
    if key == "json":
        return f"is JSON with the keys {', '.join(value)}" if value else "is JSON"
    if key == "python":  # without the folders of the machine that ran it
        value = value.replace("\\", "/").rpartition("/")[2]
    if key in PHRASES:
        return PHRASES[key].format(value) + (", in that letter case" if check.case_sensitive else "")
    return f"passes the check {key}: {json.dumps(value, ensure_ascii=False)}"
