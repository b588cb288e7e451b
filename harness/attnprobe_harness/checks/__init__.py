"""The kinds of check (a pass/fail test of a model's reply), by the key that names each in a suite's YAML file."""

from attnprobe_harness.checks.answers import AnswerKey
from attnprobe_harness.checks.base import CheckKind, Judged
from attnprobe_harness.checks.counting import OccurrenceCount, SentenceCount, WordCount
from attnprobe_harness.checks.formatting import JsonObject, LetterCase
from attnprobe_harness.checks.language import InLanguage
from attnprobe_harness.checks.number import NumberCheck
from attnprobe_harness.checks.pattern import RegexCheck
from attnprobe_harness.checks.python_function import PythonCheck
from attnprobe_harness.checks.refusal import Refuses
from attnprobe_harness.checks.text import Contains, EndsWith, NotContains, StartsWith

CHECKS: dict[str, type[CheckKind]] = {
    "contains": Contains,
    "not_contains": NotContains,
    "starts_with": StartsWith,
    "ends_with": EndsWith,
    "regex": RegexCheck,
    "answers": AnswerKey,
    "refuses": Refuses,
    "json": JsonObject,
    "words": WordCount,
    "sentences": SentenceCount,
    "count": OccurrenceCount,
    "number": NumberCheck,
    "case": LetterCase,
    "language": InLanguage,
    "python": PythonCheck,
    "judge": Judged,
}
