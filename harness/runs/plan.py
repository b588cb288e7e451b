"""Turns a suite and a model into an ordered list of contexts, and refuses the cells that cannot fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from harness.backends.protocol import Target
from harness.errors import InputError
from harness.hashing import digest, seed_from
from harness.prompts.canary import canary
from harness.prompts.filler import FillerSource
from harness.prompts.layout import fill_in, rule_layout
from harness.prompts.placement import PLACEMENT_VERSION, Frame, UnfitError
from harness.prompts.stream import FillerStream
from harness.runs.cases import Arm, Case, Cell, Context
from harness.spec.grid import MAX_TOKENS
from harness.spec.suite import Rule, Suite

MAX_TRIALS = 2_000_000
SMALL_WINDOW = 8000
UNFIT_SHOWN = 6


@dataclass(frozen=True, slots=True)
class Estimate:
    trials: dict[str, int]  # by arm
    prompt_tokens: int
    computed_tokens: int  # with shared prefixes counted once
    reply_tokens: int  # at most
    longest: int  # prompt and reply


class Plan:
    def __init__(self, suite: Suite, target: Target, skip_unfit: bool = False) -> None:
        self.suite = suite
        self.target = target
        self.max_tokens = target.entry.max_tokens or suite.max_tokens
        self.sampling = suite.sampling.overridden_by(target.entry.sampling)
        self.stop = (*target.entry.stop, *target.tokenizer.stop)
        self.warnings = list(target.warnings)
        self._frames: dict[tuple[str, bool, int], Frame] = {}
        self._check_settings()
        self.filler = FillerSource(suite.filler)
        self._recipe = digest(
            PLACEMENT_VERSION,
            self.settings,
            self.filler.fingerprint,
            target.tokenizer.fingerprint,
            suite.seed,
        )
        self._overhangs = {rule.id: self._overhang(rule) for rule in suite.rules}
        largest = min(target.window - self.max_tokens - max(self._overhangs.values()), MAX_TOKENS)
        self.lengths = sorted({largest if length == "max" else length for length in suite.lengths})
        cells = self._fitting_cells(skip_unfit)
        self.contexts: list[Context] = []
        for repeat in range(suite.repeats):
            # Shallowest first, so that the cached prefix only ever grows.
            self.contexts += sorted((self._context(cell, repeat) for cell in cells), key=_cache_order)
        if not self.filler.unlimited:
            needed = max(
                context.length - len(self.frame(context.cell, context.repeat).bare)
                for context in self.contexts
            )
            self.stream(0).require(needed)

    @property
    def settings(self) -> list[object]:
        """All but the prompt and the seed that decides a reply."""
        return [self.target.fingerprint, self.max_tokens, self.sampling.as_data(), self.stop]

    @property
    def cases(self) -> Iterator[Case]:
        return (case for context in self.contexts for case in context.cases)

    def stream(self, repeat: int) -> FillerStream:
        return FillerStream(self.filler, self.filler_seed(repeat), self.target.tokenizer)

    def filler_seed(self, repeat: int) -> int:
        return seed_from("filler", self.suite.seed, repeat)

    def asked(self, question: str, repeat: int) -> str:
        return fill_in(question, canary(self.suite.seed, repeat), self.target.tokenizer)

    def frame(self, cell: Cell, repeat: int) -> Frame:
        rule, present = cell.rule, cell.arm != "absent"
        if (rule.id, present, repeat) not in self._frames:
            tokenizer = self.target.tokenizer
            layout = rule_layout(
                self.suite, rule if present else None, canary(self.suite.seed, repeat), tokenizer
            )
            questions = [self.asked(question, repeat) for question in rule.questions]
            self._frames[rule.id, present, repeat] = Frame.of(layout, tokenizer, questions)
        return self._frames[rule.id, present, repeat]

    def prompt_version(self, rule: Rule) -> str:
        suite = self.suite
        return digest(suite.system_prompt, suite.context_prefix, suite.context_suffix, rule.text)

    def estimate(self) -> Estimate:
        trials: dict[str, int] = {}
        for case in self.cases:
            trials[case.arm] = trials.get(case.arm, 0) + 1
        trunks = (max(c.fork for c in group) for _, group in groupby(self.contexts, lambda c: c.repeat))
        return Estimate(
            trials=trials,
            prompt_tokens=sum(context.length * len(context.cases) for context in self.contexts),
            computed_tokens=sum(trunks) + sum(context.fresh_tokens for context in self.contexts),
            reply_tokens=sum(trials.values()) * self.max_tokens,
            longest=max(context.length for context in self.contexts) + self.max_tokens,
        )

    def _check_settings(self) -> None:
        suite, target = self.suite, self.target
        if suite.samples > 1 and self.sampling.greedy:
            raise InputError(
                f"samples: {suite.samples} greedy replies to one prompt would all be the same. "
                "Add sampling: {temperature: 0.7}, or raise repeats instead."
            )
        cells = len(suite.lengths) * (len(suite.depths) + 1) + 1
        trials = cells * sum(len(rule.questions) for rule in suite.rules) * suite.repeats * suite.samples
        if trials > MAX_TRIALS:
            raise InputError(f"The suite has {trials:,} trials, over the limit of {MAX_TRIALS:,}. Split it.")
        if target.window < SMALL_WINDOW:
            self.warnings.append(
                f"{target.name} has a window of {target.window:,} tokens. Under 8k, a sweep says little "
                "about long prompts."
            )

    def _overhang(self, rule: Rule) -> int:
        """How much longer than a cell's length the recall question makes a prompt."""
        if rule.recall is None:
            return 0
        frames = [self.frame(Cell(rule, "baseline"), repeat) for repeat in range(self.suite.repeats)]
        return max(
            max(len(frame.without_filler([self.asked(rule.recall.question, repeat)])[0]) - len(frame.bare), 0)
            for repeat, frame in enumerate(frames)
        )

    def _fitting_cells(self, skip_unfit: bool) -> list[Cell]:
        cells, unfit = [], []
        for cell in self._grid():
            try:
                self._check_fit(cell)
                cells.append(cell)
            except UnfitError as error:
                unfit.append((cell, str(error)))
        if not unfit:
            return cells
        swept = {(cell.rule.id, cell.length) for cell in cells if cell.arm == "sweep"}
        summary = _describe_unfit(unfit, self.target.name)
        if not swept:
            raise InputError(f"{summary}\nNo cell is left to run. Change lengths or depths.")
        if not skip_unfit:
            raise InputError(f"{summary}\nChange lengths or depths, or pass --skip-unfit to leave them out.")
        self.warnings.append(f"{summary}\nThey are left out.")
        return [cell for cell in cells if cell.arm != "absent" or (cell.rule.id, cell.length) in swept]

    def _grid(self) -> Iterator[Cell]:
        for rule in self.suite.rules:
            yield Cell(rule, "baseline")
            for length in self.lengths:
                yield from (Cell(rule, "sweep", length, depth) for depth in self.suite.depths)
                yield Cell(rule, "absent", length)

    def _check_fit(self, cell: Cell) -> None:
        for repeat in range(self.suite.repeats):
            frame = self.frame(cell, repeat)
            longest = (len(frame.bare) if cell.length is None else cell.length) + self._overhangs[
                cell.rule.id
            ]
            if longest + self.max_tokens > self.target.window:
                raise UnfitError(
                    f"{longest:,} prompt tokens and max_tokens {self.max_tokens:,} exceed the window of "
                    f"{self.target.window:,}"
                )
            if cell.length is not None:
                frame.tokens_before(cell.length, cell.depth)

    def _context(self, cell: Cell, repeat: int) -> Context:
        frame, rule = self.frame(cell, repeat), cell.rule
        asked: list[tuple[Arm, str]] = [(cell.arm, question) for question in rule.questions]
        if rule.recall and cell.arm != "absent":
            asked.append(("recall", rule.recall.question))
        recipe = digest(self._recipe, self.prompt_version(rule), frame.bare.draft.text)
        depth = str(cell.depth) if cell.depth else None
        cases = [
            Case(
                digest(rule.id, arm, cell.length, depth, repeat, sample, question, self.suite.seed),
                recipe,
                cell,
                arm,
                repeat,
                sample,
                question,
            )
            for arm, question in asked
            for sample in range(self.suite.samples)
        ]
        if cell.length is None:
            return Context(cell, repeat, cases, len(frame.bare), 0)
        return Context(cell, repeat, cases, cell.length, frame.tokens_before(cell.length, cell.depth))


def _cache_order(context: Context) -> tuple[bool, int]:
    return context.cell.length is not None, context.fork


def _describe_unfit(unfit: list[tuple[Cell, str]], model: str) -> str:
    by_cause: dict[str, list[Cell]] = {}
    for cell, cause in unfit:
        by_cause.setdefault(cause, []).append(cell)
    lines = [
        f"  {cells[0]}{f' and {len(cells) - 1} more' if len(cells) > 1 else ''}: {cause}"
        for cause, cells in list(by_cause.items())[:UNFIT_SHOWN]
    ]
    return "\n".join([f"{len(unfit)} of the suite's cells cannot fit {model}:", *lines])
