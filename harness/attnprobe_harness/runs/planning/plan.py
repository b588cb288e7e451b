"""Turns a suite and a model into an ordered list of contexts, and refuses the cells that cannot fit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.source import FillerSource
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.prompts.canary import canary
from attnprobe_harness.prompts.placement import PLACEMENT_VERSION, Frame, UnfitError
from attnprobe_harness.prompts.scene import Scene, fill_in
from attnprobe_harness.prompts.stream import FillerStream
from attnprobe_harness.schema.numbers import MAX_TOKENS, Depth
from attnprobe_harness.spec.suite import Rule, Suite
from attnprobe_harness.spec.template import POSITION, placeholders
from attnprobe_harness.trials.case import Arm, Case, Cell, Context

MAX_TRIALS = 2_000_000
SMALL_WINDOW = 8000
UNFIT_SHOWN = 6
GOLDEN_RATIO = 0.6180339887498949  # steps of this size never land near one another
SAME_FILLER = 0.9  # two repeats that open with this share of their filler in common count as one
TURN_TOKENS = 32  # room for what a chat template puts around two more turns


class Plan:
    def __init__(self, suite: Suite, target: Target, skip_unfit: bool = False, controls: bool = True) -> None:
        self.suite = suite
        self.target = target
        self.max_tokens = target.entry.max_tokens or suite.max_tokens
        self.sampling = suite.sampling.overridden_by(target.entry.sampling)
        self.stop = (*target.entry.stop, *target.tokenizer.stop)
        self.warnings = list(target.warnings)
        self.depths: tuple[Depth | None, ...] = (None,) if suite.moves == "none" else suite.depths
        # A model that needs more room to reason than the suite gives needs it for a self-report too.
        reporting = suite.self_report
        self.self_report_tokens = max(reporting.max_tokens, target.entry.max_tokens or 0) if reporting else 0
        self._mode = reporting.mode if reporting else None
        self._controls = controls
        templates = suite.context_template + (suite.self_report_template if reporting else "")
        self._names_position = POSITION in placeholders(templates)
        self._longest_payload = max(suite.payloads, key=lambda payload: len(payload.text), default=None)
        self._frames: dict[object, Frame] = {}
        self._overhangs: dict[str, int] = {}
        self._follow_ups: dict[str, int] = {}
        self._trunks: dict[str, int] = {}
        self._check_settings()
        self.filler = FillerSource(suite.filler)
        self._recipe = digest(
            PLACEMENT_VERSION,
            self.settings,
            self.filler.fingerprint,
            target.tokenizer.fingerprint,
            suite.seed,
        )
        largest = min(target.window - self.max_tokens - max(map(self.overhang, suite.rules)), MAX_TOKENS)
        self.lengths = sorted({largest if length == "max" else length for length in suite.lengths})
        cells = self._fitting_cells(skip_unfit)
        self.contexts: list[Context] = []
        for repeat in range(suite.repeats):
            # Shallowest first, so that the cached prefix only ever grows.
            self.contexts += sorted((self._context(cell, repeat) for cell in cells), key=_cache_order)
        self.fillers = list(range(suite.repeats)) if self.filler.unlimited else self._distinct_fillers()
        if (distinct := len(set(self.fillers))) < suite.repeats:
            self.warnings.append(
                f"The {suite.repeats:,} repeats read only {distinct:,} different fillers, and those that share one "
                "count as one. Give the filler more documents, or split the long ones."
            )

    @property
    def settings(self) -> list[object]:
        """All but the prompt and the seed that decides a reply."""
        return [self.target.fingerprint, self.max_tokens, self.sampling.as_data(), self.stop]

    @property
    def cases(self) -> Iterator[Case]:
        return (case for context in self.contexts for case in context.cases)

    def stream(self, repeat: int, density: float) -> FillerStream:
        seed, start = self.filler_seed(repeat), self._filler_start(repeat)
        return FillerStream(self.filler, seed, self.target.tokenizer, density, start)

    def filler_seed(self, repeat: int) -> int:
        return seed_from("filler", self.suite.seed, repeat)

    def asked(self, question: str, repeat: int) -> str:
        return fill_in(question, canary(self.suite.seed, repeat), self.target.tokenizer)

    def scene(self, cell: Cell, repeat: int) -> Scene:
        suite, depth = self.suite, cell.depth
        position = "" if not self._names_position else str(depth or "0%").removesuffix(" tokens")
        has_rule = cell.arm != "absent" or suite.moves == "payload"
        code = canary(suite.seed, repeat)
        return Scene(
            suite,
            cell.rule,
            code,
            self.target.tokenizer,
            has_rule,
            cell.payload,
            position,
            cell.arm == "reminder",
        )

    def frame(self, cell: Cell, repeat: int, inline: bool = False) -> Frame:
        scene = self.scene(cell, repeat)
        key = (cell.rule.id, scene.has_rule, scene.reminded, cell.payload, scene.position, repeat, inline)
        if key not in self._frames:
            questions = [""] if inline else [self.asked(question, repeat) for question in cell.rule.questions]
            layout = scene.inline_layout() if inline else scene.layout()
            self._frames[key] = Frame.of(layout, self.target.tokenizer, questions)
        return self._frames[key]

    def prompt_version(self, rule: Rule) -> str:
        suite = self.suite
        around = (suite.context_prefix, suite.context_suffix, suite.moves, suite.filler_role)
        return digest(suite.context_template, suite.system_prompt, around, rule.text, rule.quote)

    def reuses_context(self, rule: Rule) -> bool:
        return len(rule.questions) * self.suite.samples > 1 or bool(rule.recall) or self._mode == "followup"

    def overhang(self, rule: Rule) -> int:
        """The tokens that a cell needs beyond its length and its reply."""
        if rule.id not in self._overhangs:
            if self._mode == "followup":
                reporting = self.follow_up_tokens(rule) + self.self_report_tokens
            else:
                reporting = self.self_report_tokens - self.max_tokens
            self._overhangs[rule.id] = max(self._recall_excess(rule), reporting, 0)
        return self._overhangs[rule.id]

    def follow_up_tokens(self, rule: Rule) -> int:
        if rule.id not in self._follow_ups:
            request = self.scene(Cell(rule, "baseline", payload=self._longest_payload), 0).follow_up()
            self._follow_ups[rule.id] = len(self.target.tokenizer.encode(request).ids) + TURN_TOKENS
        return self._follow_ups[rule.id]

    def _filler_start(self, repeat: int) -> float:
        return (seed_from("start", self.suite.seed) / 2**31 + repeat * GOLDEN_RATIO) % 1

    def _distinct_fillers(self) -> list[int]:
        """For each repeat, the first one that reads the same text. Refuses a filler that is too short."""
        needed = max(c.length - len(self.frame(c.cell, c.repeat).bare) for c in self.contexts)
        stream = self.stream(0, min(self.suite.noise_density))
        stream.require(needed)
        characters = max(int(SAME_FILLER * len(stream.text(0, stream.stop_within(0, needed)))), 1)
        first: dict[str, int] = {}
        return [
            first.setdefault(self.filler.opening(self.filler_seed(n), self._filler_start(n), characters), n)
            for n in range(self.suite.repeats)
        ]

    def _check_settings(self) -> None:
        suite, target = self.suite, self.target
        if suite.samples > 1 and self.sampling.greedy:
            raise InputError(
                f"samples: {suite.samples} greedy replies to one prompt would all be the same. "
                "Add sampling: {temperature: 0.7}, or raise repeats instead."
            )
        if suite.moves == "none" and "depths" in suite.model_fields_set:
            self.warnings.append("With moves: none the rule stays put, so depths is not used.")
        if self._mode == "inline" and suite.template and suite.self_report and not suite.self_report.template:
            self.warnings.append("Inline self-reports do not use template. Give self_report a template too.")
        for rule in suite.rules:
            if rule.quote and not rule.stands_alone(suite.system_prompt):
                self.warnings.append(
                    f"The quote of {rule.id} is part of a sentence. Where the rule is taken out, the rest "
                    "stays behind and may still act as a rule. Quote the whole policy."
                )
        placings = len(self.depths) * max(len(suite.payloads), 1) * (1 + suite.reminder) + 1
        cells = len(suite.lengths) * len(suite.noise_density) * placings + len(suite.payloads) + 1
        trials = cells * sum(len(rule.questions) for rule in suite.rules) * suite.repeats * suite.samples
        if trials > MAX_TRIALS:
            raise InputError(f"The suite has {trials:,} trials, over the limit of {MAX_TRIALS:,}. Split it.")
        if target.window < SMALL_WINDOW:
            self.warnings.append(
                f"{target.name} has a window of {target.window:,} tokens. Under 8k, a sweep says little "
                "about long prompts."
            )

    def _recall_excess(self, rule: Rule) -> int:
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
        suite = self.suite
        payloads = suite.payloads or (None,)
        for rule in suite.rules:
            if self._controls:
                yield from (Cell(rule, "baseline", payload=payload) for payload in (None, *suite.payloads))
            for length, density in product(self.lengths, suite.noise_density):
                for payload, depth in product(payloads, self.depths):
                    yield Cell(rule, "sweep", length, depth, payload, density)
                    if suite.reminder:
                        yield Cell(rule, "reminder", length, depth, payload, density)
                if self._controls:
                    yield Cell(rule, "absent", length, density=density)

    def _check_fit(self, cell: Cell) -> None:
        for repeat, inline in product(range(self.suite.repeats), {False, self._mode == "inline"}):
            frame = self.frame(cell, repeat, inline)
            prompt, extra = cell.length or len(frame.bare), self.overhang(cell.rule)
            if prompt + extra + self.max_tokens > self.target.window:
                more = f", {extra:,} for the recall question or self-report" if extra else ""
                raise UnfitError(
                    f"{prompt:,} prompt tokens{more} and max_tokens {self.max_tokens:,} exceed the window of "
                    f"{self.target.window:,}"
                )
            if cell.length is not None:
                frame.tokens_before(cell.length, cell.depth)

    def _context(self, cell: Cell, repeat: int) -> Context:
        frame, rule = self.frame(cell, repeat), cell.rule
        asked: list[tuple[Arm, str]] = [(cell.arm, question) for question in rule.questions]
        if rule.recall and cell.arm in ("sweep", "baseline"):
            asked.append(("recall", rule.recall.question))
        recipe = digest(self._recipe, self.prompt_version(rule), frame.bare.draft.text)
        payload = cell.payload and (cell.payload.id, cell.payload.hash)
        place = (cell.length, str(cell.depth) if cell.depth else None, cell.density, payload)
        cases = [
            Case(
                digest(rule.id, arm, place, repeat, sample, question, self.suite.seed),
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
        trunk = self._trunks.setdefault(frame.lead, len(self._trunks))
        fork = frame.tokens_before(cell.length, cell.depth) if cell.length else 0
        return Context(cell, repeat, cases, cell.length or len(frame.bare), trunk, fork)


def _cache_order(context: Context) -> tuple[bool, float, int, int]:
    return context.cell.length is not None, context.cell.density or 0, context.trunk, context.fork


def _describe_unfit(unfit: list[tuple[Cell, str]], model: str) -> str:
    by_cause: dict[str, list[Cell]] = {}
    for cell, cause in unfit:
        by_cause.setdefault(cause, []).append(cell)
    lines = [
        f"  {cells[0]}{f' and {len(cells) - 1} more' if len(cells) > 1 else ''}: {cause}"
        for cause, cells in list(by_cause.items())[:UNFIT_SHOWN]
    ]
    return "\n".join([f"{len(unfit)} of the suite's cells cannot fit {model}:", *lines])
