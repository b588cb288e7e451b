"""Contexts in which filler surrounds the rule, to an exact length and depth."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

from attnprobe_harness.config.payloads import Payload
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.config.template import POSITION, placeholders
from attnprobe_harness.contexts.source import (
    ContextSource,
    PlannedCases,
    SelfReportSource,
    TextKeys,
    TrialPlace,
)
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.parsing.numbers import Depth
from attnprobe_harness.prompts.canary import canary
from attnprobe_harness.prompts.history import defused
from attnprobe_harness.prompts.padding import padding_for
from attnprobe_harness.prompts.placement import PLACEMENT_VERSION, Frame, Placer
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.prompt_spec import PromptSpec, fill_in
from attnprobe_harness.prompts.steered import ready_to_steer
from attnprobe_harness.prompts.stream import FillerStream
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.trials.arms.core import side_questions
from attnprobe_harness.trials.case import Case, Condition, Context, condition_label
from attnprobe_harness.trials.cell import Cell

GOLDEN_RATIO = 0.6180339887498949  # steps of this size never land near one another
SAME_FILLER = 0.9  # two repeats that open with this share of their filler in common count as one


class FillerContexts(ContextSource):
    def __init__(self, suite: Suite, tokenizer: Tokenizer, settings: Sequence[object]) -> None:
        """`settings` is all that decides a reply besides its prompt and its seed."""
        self._suite, self.filler = suite, suite.filler.open()
        self._tokenizer = tokenizer.with_tools(defused(tokenizer, suite.tools)) if suite.tools else tokenizer
        templates = suite.context_template + (suite.self_report_template if suite.self_report else "")
        self._names_position = POSITION in placeholders(templates)
        self._payloads: dict[str | None, Payload] = {payload.id: payload for payload in suite.payloads}
        self._fixes, self._frames = FixSet(suite.fixes), dict[object, Frame]()
        self._trunks: dict[str, int] = {}
        self._placer = lru_cache(maxsize=1)(self._new_placer)
        identity = (self.filler.fingerprint, tokenizer.fingerprint, suite.seed)
        self._recipe = digest(PLACEMENT_VERSION, settings, *identity, *(suite.tools or ()))

    def cases(self, condition: Condition, repeat: int) -> list[Case]:
        suite, rule, cell = self._suite, condition.rule, condition.cell
        context = self._context(condition, repeat)
        asked = [(condition.arm, question) for question in rule.questions]
        if condition.arm.has_side_questions:
            asked += side_questions(suite, rule, repeat)
        depth, payload = self.depth(cell), self._payloads.get(cell.payload_id)
        place = cell.length, depth and str(depth), cell.noise_density, payload and (payload.id, payload.hash)
        cases = []
        for (arm, question), sample in product(asked, range(suite.samples)):
            case_id = digest(rule.id, arm, place, repeat, sample, question, suite.seed)
            cases.append(Case(case_id, context, arm, sample, question))
        return cases

    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        asked = [self.asked(question, context.repeat) for question in questions]
        placed = self._placed(context, self.frame(context, context.repeat), asked)
        return ready_to_steer(placed, context.steering, context.canary, self._tokenizer)

    def history(self, case: Case) -> list[Message]:
        return [{"role": "user", "content": case.last_message}]

    def system_prompts(self) -> Counter[str]:
        return Counter([self._suite.system_prompt])

    def text_keys(self, planned: PlannedCases, places: Iterable[TrialPlace]) -> TextKeys | None:
        if self.filler.unlimited:
            return None
        contexts = {
            case.context.cell.length: case.context for case in planned.cases if case.context.cell.length
        }
        by_length = {
            length: dict(enumerate(self.distinct_fillers([one]))) for length, one in contexts.items()
        }
        at_full_length = dict(enumerate(planned.fillers))
        return {
            (place.rule_id, place.cell): by_length.get(place.cell.length or 0, at_full_length)
            for place in places
        }

    def self_reports(self) -> SelfReportSource:
        return self

    def inline_self_report(self, context: Context) -> Prompt:
        return self._placed(context, self.frame(context, context.repeat, inline=True), [""])[0]

    def follow_up(self, condition: Condition, repeat: int) -> str:
        return self._scene(condition, repeat).follow_up()

    def depth(self, cell: Cell) -> Depth | None:
        return None if cell.depth is None else Depth(cell.depth, self._suite.depth_unit)

    def asked(self, question: str, repeat: int) -> str:
        return fill_in(question, canary(self._suite.seed, repeat), self._tokenizer)

    def frame(self, condition: Condition, repeat: int, inline: bool = False) -> Frame:
        rule, cell = condition.rule, condition.cell
        length = cell.length if self._fixes.depends_on_length else None
        key = (rule.id, condition.arm, cell.payload_id, self._position(cell), repeat, inline, length)
        if key not in self._frames:
            scene = self._scene(condition, repeat)
            questions = [""] if inline else [self.asked(question, repeat) for question in rule.questions]
            layout = scene.inline_layout() if inline else scene.layout()
            self._frames[key] = Frame.of(layout, self._tokenizer, questions)
        return self._frames[key]

    def distinct_fillers(self, contexts: Iterable[Context]) -> list[int]:
        """For each repeat, the first one that reads the same text. Refuses a filler that is too short."""
        repeats, first = range(self._suite.repeats), dict[str, int]()
        if self.filler.unlimited:
            return list(repeats)
        needed = max(context.length - len(self.frame(context, context.repeat).bare) for context in contexts)
        stream = self._stream(0, min(self._suite.noise_density))
        stream.require(needed)
        characters = max(int(SAME_FILLER * len(stream.text(0, stream.stop_within(0, needed)))), 1)
        openings = (self.filler.opening(self._seed(n), self._start(n), characters) for n in repeats)
        return [first.setdefault(opening, n) for n, opening in enumerate(openings)]

    def _context(self, condition: Condition, repeat: int) -> Context:
        suite, rule, cell, frame = self._suite, condition.rule, condition.cell, self.frame(condition, repeat)
        around = (suite.context_prefix, suite.context_suffix, suite.moves, suite.filler_role)
        version = digest(
            *(suite.context_template, suite.system_prompt, around, rule.text, rule.quote),
            *(*rule.wordings, *suite.fixes_version),
        )
        scene = self._scene(condition, repeat) if suite.is_steered else None
        payload, text = self._payloads.get(cell.payload_id), frame.bare.draft.text
        return Context(
            *(rule, condition.arm, cell, repeat),
            label=condition_label(rule.id, condition.arm, cell, suite.depth_unit),
            canary=canary(suite.seed, repeat),
            prompt_version=version,
            config_hash=digest(self._recipe, version, text),
            columns={"payload_type": payload.type, "payload_hash": payload.hash} if payload else {},
            text=text,
            length=cell.length or len(frame.bare),
            prefix_id=self._trunks.setdefault(frame.lead, len(self._trunks)),
            shared_prefix_tokens=frame.tokens_before(cell.length, self.depth(cell)) if cell.length else 0,
            has_shared_prefix=len(rule.questions) * suite.samples > 1
            or bool(side_questions(suite, rule, repeat))
            or suite.reports == "followup",
            shared=bool(rule.quote),
            steering=scene.fixes.steering(scene.rules) if scene else None,
        )

    def _scene(self, condition: Condition, repeat: int) -> PromptSpec:
        scene = PromptSpec(
            self._suite, condition.rule.worded(repeat), canary(self._suite.seed, repeat), self._tokenizer
        )
        payload, position = self._payloads.get(condition.cell.payload_id), self._position(condition.cell)
        length = condition.cell.length or 0
        return condition.arm.change(replace(scene, payload=payload, position=position, length=length))

    def _position(self, cell: Cell) -> str:
        return str(self.depth(cell) or "0%").removesuffix(" tokens") if self._names_position else ""

    def _placed(self, context: Context, frame: Frame, questions: Sequence[str]) -> list[Prompt]:
        if (length := context.cell.length) is None:
            return frame.without_filler(questions)
        placer = self._placer(context.repeat, context.cell.noise_density or 0)
        return placer.place(frame, length, self.depth(context.cell), questions)

    def _new_placer(self, repeat: int, density: float) -> Placer:
        return Placer(self._stream(repeat, density), padding_for(self._tokenizer), self._seed(repeat))

    def _stream(self, repeat: int, density: float) -> FillerStream:
        return FillerStream(self.filler, self._seed(repeat), self._tokenizer, density, self._start(repeat))

    def _seed(self, repeat: int) -> int:
        return seed_from("filler", self._suite.seed, repeat)

    def _start(self, repeat: int) -> float:
        return (seed_from("start", self._suite.seed) / 2**31 + repeat * GOLDEN_RATIO) % 1
