"""The kinds of check that a rule can have, by their key in a suite."""

from attnprobe_harness.checks.answers import Answers
from attnprobe_harness.checks.counting import Count, Sentences, Words
from attnprobe_harness.checks.json_object import JsonObject
from attnprobe_harness.checks.kind import CheckKind, Judged
from attnprobe_harness.checks.language import InLanguage
from attnprobe_harness.checks.letter_case import LetterCase
from attnprobe_harness.checks.pattern import Pattern
from attnprobe_harness.checks.python_function import PythonCheck
from attnprobe_harness.checks.refusal import Refuses
from attnprobe_harness.checks.text import Contains, EndsWith, NotContains, StartsWith

CHECKS: dict[str, type[CheckKind]] = {
    "contains": Contains,
    "not_contains": NotContains,
    "starts_with": StartsWith,
    "ends_with": EndsWith,
    "regex": Pattern,
    "answers": Answers,
    "refuses": Refuses,
    "json": JsonObject,
    "words": Words,
    "sentences": Sentences,
    "count": Count,
    "case": LetterCase,
    "language": InLanguage,
    "python": PythonCheck,
    "judge": Judged,
}
