"""The source for a suite without conversations: filler surrounds the rule, to an exact length and depth.

Filler is unrelated text, and depth is how far into it the rule stands. A cell is one length and depth. An arm is a
variant of the prompt, such as the sweep (rule and filler) or the baseline (no filler). A condition is one rule in one
arm and cell. Side questions are extra ones on the same prompt, such as one that asks the model to recall the rule.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.payloads import Payload
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.config.template import POSITION, placeholders
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.contexts.source import (
    ContextSource,
    PlannedCases,
    SelfReportSource,
    TextKeys,
    TrialPlace,
    WhenFilter,
    describe_unfit,
    refuse_too_many,
    resolved_lengths,
    smallest_margin,
)
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.logs.conversation import Message, tool_names
from attnprobe_harness.parsing.numbers import MAX_TOKENS, Depth
from attnprobe_harness.prompts.chat import escape_json
from attnprobe_harness.prompts.filler_text import FillerStream, padding_for
from attnprobe_harness.prompts.placement import PLACEMENT_VERSION, FillerPlacer, PromptSkeleton, UnfitError
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.prompt_spec import PromptSpec, fill_in, make_canary
from attnprobe_harness.prompts.steered import with_steered_spans
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.trials.arms import BASELINE, SWEEP, ArmPlacement, planned_arms, side_questions
from attnprobe_harness.trials.case import Case, Condition, Context, condition_label
from attnprobe_harness.trials.cell import Cell

# Each repeat starts this share of the filler after the last, wrapping round, which spreads the starts evenly.
GOLDEN_RATIO = 0.6180339887498949
SAME_FILLER_SHARE = 0.9  # Two repeats that open with this share of their filler in common count as one.
LEAST_FILLER_WITH_EXAMPLES = 16  # This is in tokens.
TWO_TURNS_TOKENS = 32  # This is room for what a chat template puts around two more messages.


class FillerContexts(ContextSource):
    """Tests each rule in a grid of lengths and depths. Each repeat of the grid has new filler and a new {canary}."""

    knows_lengths_in_advance = True

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        super().__init__(suite, target, settings, subset)
        self._filler = suite.filler.open()
        self._tokenizer = target.tokenizer
        if suite.tools:
            self._tokenizer = target.tokenizer.with_tools(escape_json(target.tokenizer, suite.tools))
        templates = suite.context_template + (suite.self_report_template if suite.self_report else "")
        self._prompts_state_position = POSITION in placeholders(templates)
        self._payloads: dict[str | None, Payload] = {payload.id: payload for payload in suite.payloads}
        self._fixes = FixSet(suite.fixes)
        self._skeletons: dict[object, PromptSkeleton] = {}
        self._prefix_ids: dict[str, int] = {}
        # Prompts are built one repeat at a time, so only one stream of filler is kept.
        self._placer = lru_cache(maxsize=1)(self._new_placer)
        self._config_hash = digest(
            PLACEMENT_VERSION,
            settings.key,
            self._filler.fingerprint,
            target.tokenizer.fingerprint,
            suite.seed,
            *(suite.tools or ()),
        )

    def lay_out(self, skip_unfit: bool, controls: bool) -> PlannedCases:
        suite = self._suite
        refuse_too_many(self._trial_count())
        lengths = resolved_lengths(suite, self._largest_length())
        when_filter = WhenFilter(suite)
        wanted = (
            condition for condition in _grid(suite, lengths, controls) if self._subset.has_arm(condition.arm)
        )
        conditions, unfit_warnings = self._fitting_conditions(wanted, skip_unfit)
        warnings = [*_unused_setting_warnings(suite), *self._filler.warnings, *unfit_warnings]
        cases_by_context = [
            self._cases(condition, repeat)
            for repeat in range(suite.repeats)
            for condition in conditions
            if self._subset.has(condition.rule, repeat, condition.cell.length)
        ]
        fillers = self._first_repeats_with_same_filler(cases[0].context for cases in cases_by_context)
        if (distinct := len(set(fillers))) < suite.repeats:
            warnings.append(
                f"The {suite.repeats:,} repeats read only {distinct:,} different fillers, and those that share one "
                "count as one. Give the filler more documents, or split the long ones."
            )
        return PlannedCases(
            cases=[case for cases in cases_by_context for case in when_filter.keep(cases, self)],
            lengths=lengths,
            fillers=fillers,
            not_applicable=when_filter.left_out,
            offered_tools=set(tool_names(suite.tools)),
            warnings=warnings,
            reserved_tokens=self._reserved_tokens,
            follow_up_tokens=self._follow_up_tokens,
        )

    def spare_reply_tokens(self) -> int | None:
        refuse_too_many(self._trial_count())  # Finding the largest length visits every repeat.
        return smallest_margin(self._suite, self._largest_length())

    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        filled_in = [self._fill_in(question, context.repeat) for question in questions]
        prompts = self._place(context, self._skeleton(context, context.repeat), filled_in)
        return with_steered_spans(prompts, context.steering, context.canary, self._tokenizer)

    def history(self, case: Case) -> list[Message]:
        return [{"role": "user", "content": case.last_message}]

    def judge_history_counter(self, tokenizer: Tokenizer) -> Callable[[Context], int]:
        return lambda context: 0  # A judge is never shown the filler.

    def context_role(self) -> str:
        role = self._suite.filler_role
        return "user" if role == "system" and not self._tokenizer.has_system_role else role

    def system_prompts(self) -> Counter[str]:
        return Counter([self._suite.system_prompt])

    def text_keys(self, planned: PlannedCases, places: Iterable[TrialPlace]) -> TextKeys | None:
        if self._filler.unlimited:
            return None
        context_by_length = {case.context.cell.length: case.context for case in planned.cases}
        keys_by_length = {
            length: dict(enumerate(self._first_repeats_with_same_filler([context])))
            for length, context in context_by_length.items()
            if length
        }
        at_full_length = dict(enumerate(planned.fillers))
        return {
            (place.rule_id, place.cell): keys_by_length.get(place.cell.length or 0, at_full_length)
            for place in places
        }

    def self_reports(self) -> SelfReportSource:
        return self

    def inline_self_report(self, context: Context) -> Prompt:
        skeleton = self._skeleton(context, context.repeat, inline_self_report=True)
        return self._place(context, skeleton, [""])[0]

    def follow_up(self, condition: Condition, repeat: int) -> str:
        return self._prompt_spec(condition, repeat).follow_up()

    # The methods below decide what fits the model's window.

    def _largest_length(self) -> int:
        """Return the longest prompt that leaves room for a reply, and for any side question or self-report."""
        room = self._target.window - self._settings.max_tokens - max(self._reserved_tokens.values())
        return min(room, MAX_TOKENS)

    @cached_property
    def _follow_up_tokens(self) -> dict[str, int]:
        """Return, by rule, how many tokens the request for a follow-up self-report adds, if the suite has one."""
        if self._suite.self_report_mode != "followup":
            return {}
        longest_payload = max(self._suite.payloads, key=lambda payload: len(payload.text), default=None)
        cell = Cell(payload_id=longest_payload.id if longest_payload else None)
        tokens = {}
        for rule in self._suite.rules:
            message = self.follow_up(Condition(rule, BASELINE, cell), repeat=0)
            tokens[rule.id] = len(self._target.tokenizer.encode(message).ids) + TWO_TURNS_TOKENS
        return tokens

    @cached_property
    def _reserved_tokens(self) -> dict[str, int]:
        """Return, by rule, how many tokens a side question or a self-report needs beyond a trial and its reply."""
        reserved = {}
        for rule in self._suite.rules:
            if rule.id in self._follow_up_tokens:
                self_report = self._follow_up_tokens[rule.id] + self._settings.self_report_tokens
            else:  # An inline self-report takes the place of the reply.
                self_report = self._settings.self_report_tokens - self._settings.max_tokens
            reserved[rule.id] = max([*self._side_question_excesses(rule), self_report, 0])
        return reserved

    def _side_question_excesses(self, rule: Rule) -> Iterator[int]:
        """Yield, for each side question in each repeat, how far it takes a prompt beyond its cell's length."""
        for repeat in self._subset.repeats(rule, self._suite.repeats):
            for _, question in side_questions(self._suite, rule, repeat):
                skeleton = self._skeleton(Condition(rule, BASELINE, Cell()), repeat)
                (prompt,) = skeleton.without_filler([self._fill_in(question, repeat)])
                yield len(prompt) - len(skeleton.unfilled)

    def _fitting_conditions(
        self, conditions: Iterable[Condition], skip_unfit: bool
    ) -> tuple[list[Condition], list[str]]:
        """Return the conditions that fit the model, and warnings. Without `skip_unfit`, any other raises InputError."""
        fitting = []
        unfit_by_cause = defaultdict(list)
        for condition in conditions:
            try:
                self._require_fit(condition)
                fitting.append(condition)
            except UnfitError as error:
                unfit_by_cause[str(error)].append(self._label(condition))
        # A control for a length is of no use where the sweep has no cell at that length.
        swept = {
            (condition.rule.id, condition.cell.length) for condition in fitting if condition.arm == SWEEP
        }
        fitting = [
            condition
            for condition in fitting
            if condition.arm.placed != "at each length" or (condition.rule.id, condition.cell.length) in swept
        ]
        if not unfit_by_cause:
            return fitting, []
        summary = describe_unfit(unfit_by_cause, "cells", self._target.name)
        if not swept:
            raise InputError(f"{summary}\nNo cell is left to run. Change lengths or depths.")
        if not skip_unfit:
            raise InputError(f"{summary}\nChange lengths or depths, or pass --skip-unfit to leave them out.")
        return fitting, [f"{summary}\nThey are left out."]

    def _require_fit(self, condition: Condition) -> None:
        """Raise UnfitError unless, in every repeat, the condition's prompts can be built and fit the window."""
        cell = condition.cell
        reserved = self._reserved_tokens[condition.rule.id]
        reply_tokens, window = self._settings.max_tokens, self._target.window
        repeats = self._subset.repeats(condition.rule, self._suite.repeats)
        inline_choices = (False, True) if self._suite.self_report_mode == "inline" else (False,)
        for repeat, inline_self_report in product(repeats, inline_choices):
            skeleton = self._skeleton(condition, repeat, inline_self_report)
            prompt_tokens = self._length(cell, skeleton)
            if prompt_tokens + reserved + reply_tokens > window:
                more = f", {reserved:,} for the recall question or self-report" if reserved else ""
                raise UnfitError(
                    f"{prompt_tokens:,} prompt tokens{more} and max_tokens {reply_tokens:,} "
                    f"exceed the window of {window:,}"
                )
            if cell.length is not None:
                skeleton.filler_tokens_before(prompt_tokens, self._depth(cell))

    # The methods below describe the cases, without building their prompts.

    def _trial_count(self) -> int:
        """Estimate the number of trials without laying them out."""
        suite = self._suite
        arms = Counter(arm.placed for arm in planned_arms(suite, controls=True))
        length_count = len(suite.lengths or ())
        cells_at_a_length = len(suite.swept_depths) * max(len(suite.payloads), 1)
        contexts_at_a_length = cells_at_a_length * arms["in each cell"] + arms["at each length"]
        short_prompts = len(suite.payloads) + 1
        contexts = length_count * len(suite.noise_density) * contexts_at_a_length + short_prompts
        questions = sum(len(rule.questions) + len(rule.counter_questions) for rule in suite.rules)
        trials = contexts * questions * suite.repeats * suite.samples
        # In `compare`, each repeat tests only one rule at one length.
        return trials // (len(suite.rules) * length_count) if self._subset.drawn else trials

    def _cases(self, condition: Condition, repeat: int) -> list[Case]:
        """Return the cases of one condition in one repeat: each question, once for each of the suite's `samples`."""
        suite, rule, cell = self._suite, condition.rule, condition.cell
        context = self._context(condition, repeat)
        questions = [(condition.arm, question) for question in rule.questions]
        if condition.arm.has_side_questions:
            questions += side_questions(suite, rule, repeat)
        depth = self._depth(cell)
        payload = self._payloads.get(cell.payload_id)
        place = (
            cell.length,
            str(depth) if depth else None,
            cell.noise_density,
            (payload.id, payload.hash) if payload else None,
        )
        cases = []
        for (arm, question), sample in product(questions, range(suite.samples)):
            case_id = digest(rule.id, arm, place, repeat, sample, question, suite.seed)
            cases.append(Case(case_id, context, arm, sample, question))
        return cases

    def _context(self, condition: Condition, repeat: int) -> Context:
        """Describe the condition's prompt in one repeat, with its hashes and its length, without adding filler."""
        suite, rule, cell = self._suite, condition.rule, condition.cell
        skeleton = self._skeleton(condition, repeat)
        unfilled_text = skeleton.unfilled.rendered.text
        length = self._length(cell, skeleton)
        prompt_version = _prompt_version(suite, rule)
        payload = self._payloads.get(cell.payload_id)
        steering = None
        fixed_rules = []
        if suite.fixes and (prompt_spec := self._prompt_spec(condition, repeat)).has_rule:
            fixed_rules = prompt_spec.rules_in_prompt
            steering = prompt_spec.fixes.steering(fixed_rules)
        has_several_requests = (
            len(rule.questions) * suite.samples > 1
            or bool(side_questions(suite, rule, repeat))
            or suite.self_report_mode == "followup"
            or any(entry.retry for entry in suite.fixes)
        )
        return Context(
            rule=rule,
            arm=condition.arm,
            cell=cell,
            repeat=repeat,
            label=self._label(condition),
            canary=make_canary(suite.seed, repeat),
            prompt_version=prompt_version,
            config_hash=digest(self._config_hash, prompt_version, unfilled_text),
            columns={"payload_type": payload.type, "payload_hash": payload.hash} if payload else {},
            prompt_key=unfilled_text,
            length=length,
            prefix_id=self._prefix_ids.setdefault(skeleton.text_before_filler, len(self._prefix_ids)),
            shared_prefix_tokens=skeleton.filler_tokens_before(length, self._depth(cell))
            if cell.length
            else 0,
            has_shared_prefix=has_several_requests,
            shares_replies=bool(rule.quote),
            steering=steering,
            fixed_rules=fixed_rules,
        )

    def _first_repeats_with_same_filler(self, contexts: Iterable[Context]) -> list[int]:
        """Return, for each repeat, the first one that reads the same filler in the longest of these contexts.

        Raise InputError if the filler is too short for that context.
        """
        repeats = range(self._suite.repeats)
        if self._filler.unlimited:
            return list(repeats)
        tokens = max(
            context.length - len(self._skeleton(context, context.repeat).unfilled) for context in contexts
        )
        stream = self._stream(repeat=0, density=min(self._suite.noise_density))
        stream.require(tokens)
        text = stream.text(0, stream.stop_within(0, tokens))
        characters = max(int(SAME_FILLER_SHARE * len(text)), 1)
        first_repeats: dict[str, int] = {}
        openings = (
            self._filler.opening_hash(self._seed(repeat), self._start(repeat), characters)
            for repeat in repeats
        )
        return [first_repeats.setdefault(opening, repeat) for repeat, opening in enumerate(openings)]

    def _label(self, condition: Condition) -> str:
        return condition_label(condition.rule.id, condition.arm, condition.cell, self._suite.depth_unit)

    # The methods below build prompts.

    def _skeleton(
        self, condition: Condition, repeat: int, inline_self_report: bool = False
    ) -> PromptSkeleton:
        """Return the condition's prompt with no filler. Cells that differ only in their filler share one."""
        rule, cell = condition.rule, condition.cell
        length = cell.length if self._fixes.depends_on_length else None
        position = self._stated_position(cell)
        key = (rule.id, condition.arm, cell.payload_id, position, repeat, inline_self_report, length)
        if key not in self._skeletons:
            prompt_spec = self._prompt_spec(condition, repeat)
            if inline_self_report:
                layout, questions = prompt_spec.inline_self_report_layout(), [""]
            else:
                layout = prompt_spec.layout()
                questions = [self._fill_in(question, repeat) for question in rule.questions]
            self._skeletons[key] = PromptSkeleton.of(layout, self._tokenizer, questions)
        return self._skeletons[key]

    def _prompt_spec(self, condition: Condition, repeat: int) -> PromptSpec:
        """Return the rule's wording, canary and other inputs of the prompt, as changed by the condition's arm."""
        prompt_spec = PromptSpec(
            suite=self._suite,
            rule=condition.rule.variant_for_repeat(repeat),
            canary=make_canary(self._suite.seed, repeat),
            tokenizer=self._tokenizer,
            payload=self._payloads.get(condition.cell.payload_id),
            position=self._stated_position(condition.cell),
            length=condition.cell.length or 0,
        )
        return condition.arm.change_prompt(prompt_spec)

    def _length(self, cell: Cell, skeleton: PromptSkeleton) -> int:
        """Return the length of the cell's prompt. Examples may take more room than a short cell has filler."""
        if cell.length and any(entry.examples for entry in self._suite.fixes):
            return max(cell.length, len(skeleton.unfilled) + LEAST_FILLER_WITH_EXAMPLES)
        return cell.length or len(skeleton.unfilled)

    def _stated_position(self, cell: Cell) -> str:
        """Return the text that takes the place of [POSITION], or "" if no template has that placeholder."""
        if not self._prompts_state_position:
            return ""
        return str(self._depth(cell) or "0%").removesuffix(" tokens")

    def _depth(self, cell: Cell) -> Depth | None:
        return None if cell.depth is None else Depth(cell.depth, self._suite.depth_unit)

    def _fill_in(self, question: str, repeat: int) -> str:
        return fill_in(question, make_canary(self._suite.seed, repeat), self._tokenizer)

    def _place(self, context: Context, skeleton: PromptSkeleton, questions: Sequence[str]) -> list[Prompt]:
        """Return the skeleton's prompt for each question, with as much filler as the context's cell has."""
        cell = context.cell
        if cell.length is None:
            return skeleton.without_filler(questions)
        placer = self._placer(context.repeat, cell.noise_density or 0)
        return placer.place(skeleton, self._length(cell, skeleton), self._depth(cell), questions)

    def _new_placer(self, repeat: int, density: float) -> FillerPlacer:
        return FillerPlacer(self._stream(repeat, density), padding_for(self._tokenizer), self._seed(repeat))

    def _stream(self, repeat: int, density: float) -> FillerStream:
        return FillerStream(self._filler, self._seed(repeat), self._tokenizer, density, self._start(repeat))

    def _seed(self, repeat: int) -> int:
        return seed_from("filler", self._suite.seed, repeat)

    def _start(self, repeat: int) -> float:
        """Return how far into the filler's documents the repeat begins, from 0 to 1."""
        return (seed_from("start", self._suite.seed) / 2**31 + repeat * GOLDEN_RATIO) % 1


def _grid(suite: Suite, lengths: Sequence[int], controls: bool) -> Iterator[Condition]:
    """Yield every rule in every cell, in each arm that belongs in that cell."""
    payload_ids = [payload.id for payload in suite.payloads]
    cells: list[tuple[ArmPlacement, Cell]] = [
        ("without filler", Cell(payload_id=payload_id)) for payload_id in (None, *payload_ids)
    ]
    for length, density in product(lengths, suite.noise_density):
        for payload_id, depth in product(payload_ids or (None,), suite.swept_depths):
            cells.append(("in each cell", Cell(length, depth, payload_id, density)))
        cells.append(("at each length", Cell(length, noise_density=density)))
    for rule, (placement, cell), arm in product(suite.rules, cells, planned_arms(suite, controls)):
        if arm.placed == placement:
            yield Condition(rule, arm, cell)


def _prompt_version(suite: Suite, rule: Rule) -> str:
    """Return a hash of the texts that the user wrote for this rule's prompts, and of how they are arranged."""
    return digest(
        suite.context_template,
        suite.system_prompt,
        (suite.context_prefix, suite.context_suffix, suite.moves, suite.filler_role),
        rule.text,
        rule.quote,
        *rule.wordings,
        *suite.fixes_hash_data,
    )


def _unused_setting_warnings(suite: Suite) -> Iterator[str]:
    if suite.moves == "none" and "depths" in suite.model_fields_set:
        yield "With moves: none the rule stays put, so depths is not used."
    if (
        suite.self_report_mode == "inline"
        and suite.template
        and suite.self_report
        and not suite.self_report.template
    ):
        yield "Inline self-reports do not use template. Give self_report a template too."
