"""Whether a prompt, with all that follows it, fits the model's window."""

from collections.abc import Iterator
from itertools import product

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.filler import FillerContexts
from attnprobe_harness.contexts.requests import ReplySettings
from attnprobe_harness.contexts.slots import GridSubset
from attnprobe_harness.parsing.numbers import MAX_TOKENS
from attnprobe_harness.prompts.placement import UnfitError
from attnprobe_harness.trials.arms.core import BASELINE, side_questions
from attnprobe_harness.trials.case import Condition
from attnprobe_harness.trials.cell import Cell

TURN_TOKENS = 32  # room for what a chat template puts around two more turns


class Window:
    def __init__(
        self, suite: Suite, target: Target, source: FillerContexts, settings: ReplySettings, slots: GridSubset
    ) -> None:
        self._slots = slots
        self._suite, self._size, self._source, self._settings = suite, target.window, source, settings
        wordiest = max(suite.payloads, key=lambda payload: len(payload.text), default=None)
        self.follow_up_tokens: dict[str, int] = {}  # by rule, and likewise
        self.overhang: dict[str, int] = {}  # what a cell needs beyond its length and its reply
        for rule in suite.rules:
            reporting = settings.self_report_tokens - settings.max_tokens
            if suite.reports == "followup":
                asked = source.follow_up(
                    Condition(rule, BASELINE, Cell(payload_id=wordiest.id if wordiest else None)), 0
                )
                self.follow_up_tokens[rule.id] = len(target.tokenizer.encode(asked).ids) + TURN_TOKENS
                reporting = self.follow_up_tokens[rule.id] + settings.self_report_tokens
            self.overhang[rule.id] = max([*self._aside_excess(rule), reporting, 0])
        self.largest = min(target.window - settings.max_tokens - max(self.overhang.values()), MAX_TOKENS)

    def check(self, condition: Condition) -> None:
        """Raises UnfitError."""
        cell, extra, reply = condition.cell, self.overhang[condition.rule.id], self._settings.max_tokens
        repeats = self._slots.repeats(condition.rule, self._suite.repeats)
        for repeat, inline in product(repeats, {False, self._suite.reports == "inline"}):
            frame = self._source.frame(condition, repeat, inline)
            if (prompt := cell.length or len(frame.bare)) + extra + reply > self._size:
                more = f", {extra:,} for the recall question or self-report" if extra else ""
                raise UnfitError(
                    f"{prompt:,} prompt tokens{more} and max_tokens {reply:,} exceed the window of {self._size:,}"
                )
            if cell.length is not None:
                frame.tokens_before(cell.length, self._source.depth(cell))

    def _aside_excess(self, rule: Rule) -> Iterator[int]:
        """In each repeat, how much longer than a cell's length another question makes a prompt."""
        for repeat in self._slots.repeats(rule, self._suite.repeats):
            for _, question in side_questions(self._suite, rule, repeat):
                frame = self._source.frame(Condition(rule, BASELINE, Cell()), repeat)
                (prompt,) = frame.without_filler([self._source.asked(question, repeat)])
                yield len(prompt) - len(frame.bare)
