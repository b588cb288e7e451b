"""Adds filler to a prompt's layout until it has an exact length, with one text at an exact position.

That "moving text" is the rule under test or a prompt injection, and its `Depth` says where in the filler it goes. The
unrelated text on each side of it is a run of filler: whole sentences, then short padding to reach the exact count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Self

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import seed_from
from attnprobe_harness.parsing.numbers import Depth
from attnprobe_harness.prompts.filler_text import FillerStream, PaddingPool
from attnprobe_harness.prompts.layout import FILLER_AFTER, FILLER_BEFORE, QUESTION, PromptLayout
from attnprobe_harness.prompts.prompt import Prompt, TokenizedMessages, prompts_for_questions
from attnprobe_harness.prompts.tokenizer import Tokenizer

# Raise this when the same inputs would give another prompt, so that stored trials are looked at again.
PLACEMENT_VERSION = 1

MAX_PADDING_ATTEMPTS = 60  # This many paddings are tried for one run of filler.
MAX_CORRECTIONS = 6  # The whole prompt is tokenized at most this many times.


class UnfitError(InputError):
    """No prompt can have the length and depth that were asked for, or it would not fit the model's window."""


@dataclass(frozen=True, slots=True)
class PromptSkeleton:
    """A layout that has been tokenized with no filler, which is all that planning needs."""

    layout: PromptLayout
    tokenizer: Tokenizer
    unfilled: TokenizedMessages  # This is the prompt with its longest question and no filler.
    # The shortest run of filler, one word and its paragraph break, takes this many tokens.
    min_run_tokens: int
    text_before_filler: str  # Skeletons that agree in this can share a cached prefix.

    @classmethod
    def of(cls, layout: PromptLayout, tokenizer: Tokenizer, questions: Sequence[str]) -> Self:
        """Measure the layout with the longest of the questions."""
        tokenize = partial(TokenizedMessages.of, layout, tokenizer)
        unfilled = max((tokenize({QUESTION: question}) for question in questions), key=len)
        word_before = tokenize({**unfilled.fills, FILLER_BEFORE: "A"})
        word_after = tokenize({**unfilled.fills, FILLER_AFTER: "A"})
        filler_start, _ = word_before.rendered.parts[FILLER_BEFORE]
        return cls(
            layout=layout,
            tokenizer=tokenizer,
            unfilled=unfilled,
            min_run_tokens=max(len(word_before) - len(unfilled), len(word_after) - len(unfilled), 1),
            text_before_filler=word_before.rendered.text[:filler_start],
        )

    @property
    def earliest_position(self) -> int:
        """Return the token at which the moving text starts when no filler comes before it."""
        return self.unfilled.span(self.layout.moving_label)[0] if self.layout.moving_label else 0

    def filler_tokens_before(self, length: int, depth: Depth | None) -> int:
        """Return how much of the filler comes before the moving text. Where nothing moves, all of it does.

        Raise UnfitError if no prompt can have that length and depth.
        """
        filler = length - len(self.unfilled)
        if filler < self.min_run_tokens:
            raise UnfitError(
                f"the prompt takes {len(self.unfilled):,} tokens before any filler; "
                f"use a length of at least {len(self.unfilled) + self.min_run_tokens:,}"
            )
        if depth is None or not self.layout.moving_label:
            return filler
        is_share = depth.unit == "share"
        before = round(depth.value * filler) if is_share else int(depth.value) - self.earliest_position
        if before > filler:
            raise UnfitError(f"the last free slot is token {self.earliest_position + filler:,}")
        # A run of filler too short to be a paragraph joins the other run.
        if before < self.min_run_tokens:
            return 0
        return filler if filler - before < self.min_run_tokens else before

    def without_filler(self, questions: Sequence[str]) -> list[Prompt]:
        """Return the prompt for each question, with no filler."""
        return prompts_for_questions(self.layout, self.tokenizer, self.unfilled, questions)

    def with_filler(self, before: str, after: str) -> TokenizedMessages:
        """Tokenize the prompt with these two runs of filler, and with its longest question."""
        fills = {**self.unfilled.fills, FILLER_BEFORE: before, FILLER_AFTER: after}
        return TokenizedMessages.of(self.layout, self.tokenizer, fills)


@dataclass(frozen=True, slots=True)
class _FillerRun:
    """The filler on one side of the moving text: the stream's sentences from `start` to `stop`, then padding."""

    start: int = 0
    stop: int = 0
    padding: Sequence[str] = ()

    def with_padding(self, text: str) -> str:
        return " ".join([text.rstrip(), *self.padding]).lstrip()


_EMPTY_RUN = _FillerRun()


class FillerPlacer:
    """Builds prompts from one stream of filler. All of them read it from its start, so that prefix caches hit."""

    def __init__(self, stream: FillerStream, padding: PaddingPool, seed: int) -> None:
        self._stream = stream
        self._padding = padding
        self._seed = seed

    def place(
        self, skeleton: PromptSkeleton, length: int, depth: Depth | None, questions: Sequence[str]
    ) -> list[Prompt]:
        """Return a prompt for each question, with the moving text at `depth` and the longest at `length` tokens.

        The filler is fitted on an abridged prompt, which is quick. The whole prompt is then tokenized, and any
        error is subtracted from the targets of the next try.
        """
        before = skeleton.filler_tokens_before(length, depth)
        after = length - len(skeleton.unfilled) - before
        position = skeleton.earliest_position + before
        moving_label = skeleton.layout.moving_label
        target_position, target_length = position, length
        for correction in range(MAX_CORRECTIONS):
            random = Random(seed_from(self._seed, before, correction))
            first = second = _EMPTY_RUN
            if before:
                # The first run decides the position. With nothing after it, it decides the length instead.
                target = target_position if after else target_length
                measure = partial(self._estimate, skeleton, second=_EMPTY_RUN, of_position=bool(after))
                first = self._fit_run(0, before, measure, target=target, random=random, used=())
            if after:
                measure = partial(self._estimate, skeleton, first, of_position=False)
                second = self._fit_run(
                    first.stop, after, measure, target=target_length, random=random, used=first.padding
                )
            whole = skeleton.with_filler(self._text_of(first), self._text_of(second))
            position_error = (
                whole.span(moving_label)[0] - position if moving_label and before and after else 0
            )
            length_error = len(whole) - length
            if not position_error and not length_error:
                return prompts_for_questions(skeleton.layout, skeleton.tokenizer, whole, questions)
            target_position -= position_error
            target_length -= length_error
        raise UnfitError(
            f"With the tokenizer {skeleton.tokenizer.name}, no prompt of exactly {length:,} tokens has the text at "
            f"token {position:,}. Change the length or the depth by a few tokens."
        )

    def _fit_run(
        self,
        start: int,
        tokens: int,
        measure: Callable[[_FillerRun], int],
        target: int,
        random: Random,
        used: Sequence[str],
    ) -> _FillerRun:
        """Return a run of about `tokens` for which `measure` gives `target`, or else the last one that was tried.

        The run begins at the stream's sentence `start`, and its padding has none of the `used` sentences.
        """
        min_gap = self._padding.min_easy_gap
        stop = self._stream.stop_within(start, tokens - min_gap - 3)
        gap = tokens - self._stream.tokens(start, stop)
        for _ in range(MAX_PADDING_ATTEMPTS):
            run = _FillerRun(start, stop, self._padding.sentences(max(gap, 1), random, used))
            error = measure(run) - target
            if not error:
                break
            gap = max(gap - error, 0)
            while gap < min_gap and stop > start:  # Give up sentences until the gap is easy to pad.
                stop -= 1
                gap += self._stream.tokens(stop, stop + 1)
        return run

    def _estimate(
        self, skeleton: PromptSkeleton, first: _FillerRun, second: _FillerRun, of_position: bool
    ) -> int:
        """Estimate the moving text's position, or else the prompt's length, by tokenizing only the runs' ends."""
        before, skipped_before = self._stream.abridged(first.start, first.stop)
        after, skipped_after = self._stream.abridged(second.start, second.stop)
        abridged = skeleton.with_filler(first.with_padding(before), second.with_padding(after))
        if of_position and skeleton.layout.moving_label:
            return abridged.span(skeleton.layout.moving_label)[0] + skipped_before
        return len(abridged) + skipped_before + skipped_after

    def _text_of(self, run: _FillerRun) -> str:
        return run.with_padding(self._stream.text(run.start, run.stop))
