"""The context source for live conversations. It plans the cases, and a `Dialogue` builds their prompts later.

A planned case is the first reply of a tested turn. The later steps of that turn, after a tool's result, and the
replies of the untested turns are not known in advance. They become cases as the conversation unfolds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.asked import AskedContexts, context_label
from attnprobe_harness.contexts.chats import Chat, ReplyPoint, how_many_fit
from attnprobe_harness.contexts.conversations import ChatContext, Cut, chat_columns, point_of
from attnprobe_harness.contexts.live.compaction import Compactor
from attnprobe_harness.contexts.live.dialogue import REACHED_SHARE, Dialogue, DialogueSetup
from attnprobe_harness.contexts.live.script import with_empty_replies
from attnprobe_harness.contexts.live.simulated_user import user_max_tokens
from attnprobe_harness.contexts.live.sizes import ConversationSizes, Limits, RequestBound
from attnprobe_harness.contexts.live.thread import LiveContext, PlannedLiveContext
from attnprobe_harness.contexts.live.tools import ToolResults
from attnprobe_harness.contexts.live.user_functions import Memo, UserFunction
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.contexts.source import WhenFilter
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.loaded import LoadedLogs
from attnprobe_harness.prompts.placement import UnfitError
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.trials.arms import NEUTRAL, SLIP, SWEEP
from attnprobe_harness.trials.case import Case, Condition, Context
from attnprobe_harness.trials.cell import Cell


class LiveContexts(AskedContexts):
    """Plans a suite's cases on conversations that the model is yet to hold."""

    tokens_per_turn = (
        6  # With so many turns, a built-in conversation reaches its length even on empty replies.
    )

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        super().__init__(suite, target, settings, subset)
        self.user = settings.user
        self._logged: list[Chat] = []  # These are whole, and `_chats` are their scripts with empty replies.
        self._sizes: dict[int, ConversationSizes] = {}
        self._first_prompts: dict[tuple[str, int], int] = {}  # These are lengths, by rule and repeat.
        # A `when` that may read what a model has written cannot be applied until the dialogue gets there.
        known_rules = [
            rule for rule in suite.rules if rule.questions and rule.when and not rule.when.runs_code
        ]
        self._when_filter = WhenFilter(suite.model_copy(update={"rules": tuple(known_rules)}))
        self._conditions = {rule.id: WhenCondition(rule.when) for rule in suite.rules}
        self._functions = {
            key: UserFunction(source, key) for key, source in suite.application_functions.items()
        }
        self._config_hash = digest(
            self._config_hash,
            [function.fingerprint for function in self._functions.values()],
            self.user and self.user.fingerprint,
        )

    def live(self) -> "LiveContexts":
        return self

    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        assert isinstance(context, LiveContext)
        return context.prompts(questions)

    def group_by_dialogue(self, cases: Iterable[Case]) -> list[list[Case]]:
        """Group the planned cases that one conversation of the model's serves."""
        groups: dict[tuple[int, str], list[Case]] = defaultdict(list)
        for case in cases:
            groups[case.context.repeat, case.context.prompt_key].append(case)
        return list(groups.values())

    def dialogue(self, cases: list[Case], memo: Memo) -> Dialogue:
        """Start the conversation for one group of cases. `memo` keeps what the user's functions return."""
        suite = self._suite
        assert suite.conversations is not None
        first = cases[0].context
        logged = self._logged[first.repeat]
        slip = self._subset.slips[first.rule.id, first.repeat] if first.arm == SLIP else None
        tool_function = self._functions.get("tool_results")
        setup = DialogueSetup(
            suite=suite,
            tokenizer=self._target.tokenizer,
            conditions=self._conditions,
            tools=ToolResults(logged.conversation, tool_function, memo, suite.conversations.builtin),
            compact=Compactor(suite.compact, self._functions.get("compact"), memo) if suite.compact else None,
            user=self.user,
            slips={self.slip_turn(first.rule, first.repeat): slip} if slip else {},
        )
        return Dialogue(setup, logged, cases)

    def slip_turn(self, rule: Rule, repeat: int) -> int:
        """Return the turn that a slip replaces: the second, or the one after the user has stated the rule."""
        return (self._logged[repeat].quote_turn(rule) or 1) + 1

    def request_bounds(self, cases: Iterable[Case]) -> list[RequestBound]:
        """Return a bound on each request that the planned cases may need, from their conversations' first turn on."""
        bounds: dict[object, RequestBound] = {}
        for group in self.group_by_dialogue(cases):
            for bound in self._dialogue_bounds(group):
                bounds[bound.key] = bound
        return list(bounds.values())

    def case_bounds(self, case: Case, first: int | None = None) -> Iterator[RequestBound]:
        """Yield a bound for each reply that a planned case is scored on, after a first prompt of `first` tokens."""
        rule, repeat = case.context.rule, case.context.repeat
        turn, _ = _turn_and_length(case)
        if self._listed_turns and rule.kind == "prohibition" and not rule.questions:
            turn = 1 + max((listed for listed in self._listed_turns if listed < turn), default=0)
        first = first or self._first_prompt_tokens(rule, repeat)
        return self._sizes_of(repeat).case_bounds(first, case, first_turn=turn)

    def _dialogue_bounds(self, cases: list[Case]) -> Iterator[RequestBound]:
        repeat = cases[0].context.repeat
        longest_first = max(self._first_prompt_tokens(case.context.rule, repeat) for case in cases)
        first = longest_first + self._reserved_tokens + self._fix_tokens()
        yield from self._sizes_of(repeat).history_bounds(first, max(cases, key=_turn_and_length))
        for case in cases:
            yield from self.case_bounds(case, first)

    def _load_chats(self) -> LoadedLogs:
        log = super()._load_chats()
        self._logged = self._chats
        self._chats = [with_empty_replies(chat) for chat in self._logged]
        return log

    def _points(self, rule: Rule, repeat: int) -> list[ReplyPoint]:
        chat = self._chats[repeat]
        return chat.question_points() if rule.questions else chat.reply_points()

    def _cuts(self, rule: Rule, repeat: int, points: list[ReplyPoint]) -> list[Cut]:
        """For a length, return the turn by which even empty replies reach it, or else the last turn."""
        if not self._lengths or not points:
            return super()._cuts(rule, repeat, points)
        renderer = self._renderer(repeat)
        prompt_spec = replace(renderer.prompt_spec(Condition(rule, SWEEP, Cell())), with_fixes=False)

        def length_at(index: int) -> int:
            return renderer.length(prompt_spec, points[index])

        cuts = []
        for length in (length for length in self._lengths if self._subset.has(rule, repeat, length)):
            if length_at(0) > length:
                self._record_unfit(
                    rule, repeat, points[0], cause=f"its first prompt is longer than {length:,} tokens"
                )
                continue
            too_short = how_many_fit(len(points), length_at, int(REACHED_SHARE * length))
            cuts.append((Cell(length), points[min(too_short, len(points) - 1)]))
        return cuts

    def _cases(self, condition: Condition, repeat: int, point: ReplyPoint | None) -> list[Case]:
        rule, cell = condition.rule, condition.cell
        if condition.arm == NEUTRAL and (point is None or point.turn == 1):
            return []
        slip = self._subset.slips.get((rule.id, repeat)) if condition.arm == SLIP else None
        if condition.arm == SLIP and slip is None:
            return []
        # A control such as the reminder branches off the sweep's conversation, and has none of its own.
        own_arm = condition.arm if condition.arm.has_own_conversation else SWEEP
        renderer = self._renderer(repeat)
        prompt_spec = renderer.prompt_spec(Condition(rule, own_arm, cell))
        dialogue_key = digest(
            renderer.system_prompt(prompt_spec).text,
            [fixable.id for fixable in renderer.fixable_rules(prompt_spec)],
            None if own_arm == SWEEP else [own_arm, rule.id],
            *([asdict(slip)] if slip else []),
        )
        first = self._first_prompt_tokens(rule, repeat)
        length = cell.length or self._sizes_of(repeat).typical(first, point.turn if point else 1)
        if condition.arm.is_the_conversation and not cell.length:
            self._require_room(rule, repeat, point, typical_length=length)
        chat = self._chats[repeat]
        context = PlannedLiveContext(
            rule=rule,
            arm=condition.arm,
            cell=cell,
            repeat=repeat,
            label=context_label(condition, chat, point),
            canary=prompt_spec.canary,
            prompt_version=self._prompt_versions[rule.id],
            config_hash=digest(self._config_hash, chat.content_hash, dialogue_key),
            columns=chat_columns(chat, point),
            prompt_key=dialogue_key,
            length=length,
            prefix_id=self._prefix_ids.setdefault(dialogue_key, len(self._prefix_ids)),
            shared_prefix_tokens=0,
            has_shared_prefix=True,
            shares_replies=True,
            point=point,
        )
        return self._cases_for_questions(context, self._questions(condition, repeat, point))

    def _case_place(self, context: ChatContext) -> tuple[object, ...]:
        # The turn at which a length is reached depends on the model, and a case's id must not.
        turn = context.point.turn if context.point and not context.cell.length else None
        return "own", self._chats[context.repeat].stable_name, context.cell.length, turn

    def _require_room(self, rule: Rule, repeat: int, point: ReplyPoint | None, typical_length: int) -> None:
        """Raise UnfitError if the prompt could not fit the window even after empty replies."""
        window, reply_tokens = self._target.window, self._settings.max_tokens
        room = window - reply_tokens - self._reserved_tokens
        if (
            self._suite.compact or 2 * typical_length < room
        ):  # Most prompts need not be rendered to be cleared.
            return
        renderer = self._renderer(repeat)
        if renderer.length(renderer.prompt_spec(Condition(rule, SWEEP, Cell())), point) > room:
            raise UnfitError(f"the prompt and max_tokens {reply_tokens:,} exceed the window of {window:,}")

    def _first_prompt_tokens(self, rule: Rule, repeat: int) -> int:
        """Return the length of the conversation's first prompt, with room for any question of the rule's."""
        if (rule.id, repeat) not in self._first_prompts:
            renderer = self._renderer(repeat)
            on_the_message = rule.model_copy(update={"questions": ()})
            prompt_spec = renderer.prompt_spec(Condition(on_the_message, SWEEP, Cell()))
            length = renderer.length(prompt_spec, self._chats[repeat].question_points()[0])
            self._first_prompts[rule.id, repeat] = length + max(
                map(self._count_tokens, rule.questions), default=0
            )
        return self._first_prompts[rule.id, repeat]

    def _sizes_of(self, repeat: int) -> ConversationSizes:
        if repeat not in self._sizes:
            logged = self._logged[repeat]
            limits = Limits(
                prompt_tokens=self._target.window - self._settings.max_tokens,
                reply_tokens=self._settings.max_tokens,
                steps=self._suite.max_steps if logged.conversation.tools else 1,
                user_tokens=user_max_tokens(self.user) if self.user else None,
            )
            turns = min(logged.last_turn(), max(self._listed_turns, default=logged.last_turn()))
            self._sizes[repeat] = ConversationSizes(
                logged.conversation, self._target.tokenizer, limits, turns
            )
        return self._sizes[repeat]


def _turn_and_length(case: Case) -> tuple[int, int]:
    """Return how far into its conversation a planned case lies."""
    point = point_of(case.context)
    return point.turn if point else 1, case.context.cell.length or 0
