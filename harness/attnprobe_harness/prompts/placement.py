"""Fills a layout to an exact length, with its moving text at an exact position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Self

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import seed_from
from attnprobe_harness.parsing.numbers import Depth
from attnprobe_harness.prompts.layout import AFTER, BEFORE, QUESTION, Layout
from attnprobe_harness.prompts.padding import Padding
from attnprobe_harness.prompts.prompt import Measured, Prompt, prompts_for
from attnprobe_harness.prompts.stream import FillerStream
from attnprobe_harness.prompts.tokenizer import Tokenizer

# Raise this when the same inputs would give another prompt, so that stored trials are looked at again.
PLACEMENT_VERSION = 1

ATTEMPTS = 60
CORRECTIONS = 6


class UnfitError(InputError):
    """No prompt has this length and depth."""


@dataclass(frozen=True, slots=True)
class Frame:
    """A layout measured with no filler, which is all that planning needs."""

    layout: Layout
    tokenizer: Tokenizer
    bare: Measured  # with the longest question
    shortest_run: int  # the tokens that one word and its paragraph break take
    lead: str  # the prompt up to its filler. Frames with the same lead can share a cached prefix

    @classmethod
    def of(cls, layout: Layout, tokenizer: Tokenizer, questions: Sequence[str]) -> Self:
        bare = max((Measured.of(layout, tokenizer, {QUESTION: question}) for question in questions), key=len)
        first, second = (Measured.of(layout, tokenizer, {**bare.fills, run: "A"}) for run in (BEFORE, AFTER))
        lead = first.draft.text[: first.draft.parts[BEFORE][0]]
        return cls(layout, tokenizer, bare, max(len(first) - len(bare), len(second) - len(bare), 1), lead)

    def tokens_before(self, length: int, depth: Depth | None) -> int:
        """How much of the filler comes before the moving text. Where nothing moves, all of it."""
        filler = length - len(self.bare)
        if filler < self.shortest_run:
            raise UnfitError(
                f"the prompt takes {len(self.bare):,} tokens before any filler; "
                f"use a length of at least {len(self.bare) + self.shortest_run:,}"
            )
        if depth is None or not self.layout.moving:
            return filler
        before = round(depth.value * filler) if depth.unit == "share" else int(depth.value) - self.first_slot
        if before > filler:
            raise UnfitError(f"the last free slot is token {self.first_slot + filler:,}")
        # A run of filler too short to be a paragraph joins the other run.
        if before < self.shortest_run:
            return 0
        return filler if filler - before < self.shortest_run else before

    @property
    def first_slot(self) -> int:
        return self.bare.span(self.layout.moving)[0] if self.layout.moving else 0

    def without_filler(self, questions: Sequence[str]) -> list[Prompt]:
        return prompts_for(self.layout, self.tokenizer, self.bare, questions)


@dataclass(frozen=True, slots=True)
class Stretch:
    """A run of filler: whole sentences of the stream, then padding."""

    start: int = 0
    stop: int = 0
    padding: Sequence[str] = ()

    def with_padding(self, text: str) -> str:
        return " ".join([text.rstrip(), *self.padding]).lstrip()


class Placer:
    """Builds one repeat's prompts. They all read one stream from its start, so prefix caches hit."""

    def __init__(self, stream: FillerStream, padding: Padding, seed: int) -> None:
        self._stream = stream
        self._padding = padding
        self._seed = seed

    def place(self, frame: Frame, length: int, depth: Depth | None, questions: Sequence[str]) -> list[Prompt]:
        """Solves on an abridged prompt, which is quick, then measures the whole prompt and corrects."""
        before = frame.tokens_before(length, depth)
        after = length - len(frame.bare) - before
        position = frame.first_slot + before
        moving = frame.layout.moving
        position_error = length_error = 0
        for correction in range(CORRECTIONS):
            random = Random(seed_from(self._seed, before, correction))
            first = second = Stretch()
            if before:
                # With nothing after it, the first run also decides the length.
                target = position - position_error if after else length - length_error
                measure = partial(self._estimate, frame, bool(after), second=Stretch())
                first = self._solve(0, before, target, measure, random, used=())
            if after:
                measure = partial(self._estimate, frame, False, first)
                second = self._solve(first.stop, after, length - length_error, measure, random, first.padding)
            texts = [run.with_padding(self._stream.text(run.start, run.stop)) for run in (first, second)]
            whole = self._measure(frame, *texts)
            position_miss = whole.span(moving)[0] - position if moving and before and after else 0
            if not position_miss and len(whole) == length:
                return prompts_for(frame.layout, frame.tokenizer, whole, questions)
            position_error += position_miss
            length_error += len(whole) - length
        raise UnfitError(
            f"With the tokenizer {frame.tokenizer.name}, no prompt of exactly {length:,} tokens has the text at "
            f"token {position:,}. Change the length or the depth by a few tokens."
        )

    def _solve(
        self,
        start: int,
        tokens: int,
        target: int,
        measure: Callable[[Stretch], int],
        random: Random,
        used: Sequence[str],
    ) -> Stretch:
        """A run of about `tokens` for which `measure` gives `target`, or else the last one tried."""
        room = self._padding.comfortable
        stop = self._stream.stop_within(start, tokens - room - 3)
        gap = tokens - self._stream.tokens(start, stop)
        for _ in range(ATTEMPTS):
            run = Stretch(start, stop, self._padding.sentences(max(gap, 1), random, used))
            miss = measure(run) - target
            if not miss:
                break
            gap = max(gap - miss, 0)
            while gap < room and stop > start:
                stop -= 1
                gap += self._stream.tokens(stop, stop + 1)
        return run

    def _estimate(self, frame: Frame, of_position: bool, first: Stretch, second: Stretch) -> int:
        (before, skipped_before), (after, skipped_after) = (
            self._stream.abridged(run.start, run.stop) for run in (first, second)
        )
        short = self._measure(frame, first.with_padding(before), second.with_padding(after))
        if of_position and frame.layout.moving:
            return short.span(frame.layout.moving)[0] + skipped_before
        return len(short) + skipped_before + skipped_after

    @staticmethod
    def _measure(frame: Frame, before: str, after: str) -> Measured:
        return Measured.of(frame.layout, frame.tokenizer, {**frame.bare.fills, BEFORE: before, AFTER: after})
