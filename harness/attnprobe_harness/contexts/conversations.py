"""The base class for testing rules in conversations: where each one is cut, and what is left untested.

A point is a place where the model is to reply. A cell is the turn or prompt length that a point's results count
under. An arm is a variant of the prompt: the sweep is the conversation as it is, and the baseline is the short prompt
that the sweep is compared with. A rule's `when` is a check that limits which messages the rule applies to.
"""

import json
from abc import abstractmethod
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, chain, product
from statistics import median_low
from typing import ClassVar

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chats import Chat, ReplyPoint, load_chats
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.contexts.source import (
    ContextSource,
    PlannedCases,
    TextKeys,
    TrialPlace,
    WhenFilter,
    describe_unfit,
    refuse_too_many,
    smallest_margin,
)
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Message, calls_in, parse_arguments, same_tool, tool_names
from attnprobe_harness.logs.loaded import LoadedLogs
from attnprobe_harness.prompts.prompt import LoggedReply
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.meta import ConversationsMeta, LoggedPromptMeta
from attnprobe_harness.trials.arms import BASELINE, SWEEP, Arm
from attnprobe_harness.trials.case import Case, Condition, Context
from attnprobe_harness.trials.cell import Cell, turn_bands

LOGGED_MESSAGE = ""  # As a case's question, this stands for the log's own message.
QUESTION_TOKENS = 64  # This is kept free after a conversation, for a question that is longer than the others.

Cut = tuple[Cell, ReplyPoint]  # This pairs a tested point with the cell that its results count in.


@dataclass(frozen=True, slots=True, eq=False)
class ChatContext(Context):
    """A context that is a conversation up to some point."""

    point: ReplyPoint | None = None  # It is None for a question with no history.


def point_of(context: Context) -> ReplyPoint | None:
    """Return where the context's conversation is cut, or None for a question with no history."""
    assert isinstance(context, ChatContext)
    return context.point


class ConversationContexts(ContextSource):
    """The base of the sources that test rules in conversations. A `repeat` is the index of one conversation.

    `lay_out` goes through every conversation and rule. A subclass says at which points a rule can be tested, in which
    arms, and what the cases and prompts of a point are.
    """

    knows_lengths_in_advance = False
    can_join: ClassVar[bool]  # If true, the suite's `join` may chain short conversations into long ones.

    tokens_per_turn: ClassVar[int | None] = (
        None  # If set, this sizes the built-in conversations for a length.
    )

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        super().__init__(suite, target, settings, subset)
        self._listed_turns = set(suite.turns) if isinstance(suite.turns, tuple) else set[int]()
        self._when_filter = WhenFilter(suite)

        # `lay_out` sets these. A suite has either lengths or turns, so one of those two lists stays empty.
        self._chats: list[Chat] = []
        self._lengths: list[int] = []
        self._cell_turns: list[int] = []  # This is the first turn of each cell.
        self._longest_turns = 0

        # These record what `lay_out` tests and what it leaves out, for the notes.
        self._reached: set[int] = set()  # Some conversation reaches each of these lengths or turns.
        self._tested: set[tuple[str, int | None]] = set()  # Each is a rule's id and a length or turn.
        self._chats_lacking_quote: Counter[str] = Counter()
        self._chats_lacking_tool: Counter[str] = Counter()
        self._unfit_by_cause: dict[str, list[str]] = defaultdict(list)

    def lay_out(self, skip_unfit: bool, controls: bool) -> PlannedCases:
        log = self._load_chats()
        self._refuse_missing_quotes()
        cases = self._all_cases(self._arms(controls))
        notes = [
            *self._unused_setting_notes(),
            *log.notes,
            *(note for rule in self._suite.rules for note in self._rule_notes(rule)),
            *self._coverage_notes(),
            *self._log_notes(log),
            *self._unfit_notes(cases, skip_unfit),
        ]
        swept_turns = {case.context.cell.turn for case in cases if case.arm == SWEEP}
        return PlannedCases(
            cases=cases,
            lengths=self._lengths,
            fillers=[chat.counts_as for chat in self._chats],
            not_applicable=self._when_filter.left_out,
            offered_tools={name for chat in self._chats for name in tool_names(chat.conversation.tools)},
            called_tools=self._called_tools(),
            warnings=notes,
            logs=log if log.formats else None,
            replayed=ConversationsMeta(
                turns=[turn for turn in self._cell_turns if turn in swept_turns],
                last_turn=self._cell_turns[-1] if self._listed_turns else self._longest_turns,
                unreached=self._untested(),
                skipped=len(log.skipped_records),
                unfit=sum(map(len, self._unfit_by_cause.values())),
                notes=notes,
                lacking_quote=dict(self._chats_lacking_quote),
                hidden_by_when=self._hidden_by_when(cases),
                usual_turns=median_low(chat.last_turn() for chat in self._chats),
                logged_breaks=self._breaks_in_history(cases),
                prose_has_no_reply=True,
                quoted_prompt=self._quoted_prompt(),
            ),
        )

    def spare_reply_tokens(self) -> int | None:
        margin = smallest_margin(self._suite, self._target.window - self._settings.max_tokens)
        return None if margin is None else margin - QUESTION_TOKENS

    def history(self, case: Case) -> list[Message]:
        conversation = self._chats[case.context.repeat].conversation
        point = point_of(case.context)
        system = [{"role": "system", "content": conversation.system}] if conversation.system else []
        if point and case.question == LOGGED_MESSAGE:
            return [*system, *conversation.messages[: point.stop]]
        earlier = conversation.messages[: point.user_index] if point else []
        return [*system, *earlier, {"role": "user", "content": case.last_message}]

    def judge_history_counter(self, tokenizer: Tokenizer) -> Callable[[Context], int]:
        @cache
        def tokens_before_each_message(repeat: int) -> list[int]:
            conversation = self._chats[repeat].conversation
            # A system prompt of the suite's is counted with the part of the judge's prompt that never varies.
            texts = ["" if self._suite.system_prompt else conversation.system]
            texts += [json.dumps(message, ensure_ascii=False) for message in conversation.messages]
            return list(accumulate(len(tokenizer.encode(text).ids) for text in texts))

        def count(context: Context) -> int:
            point = point_of(context)
            return tokens_before_each_message(context.repeat)[point.stop if point else 0]

        return count

    def context_role(self) -> str:
        return "history"

    def system_prompts(self) -> Counter[str]:
        return Counter(chat.conversation.system for chat in self._chats)

    def text_keys(self, planned: PlannedCases, places: Iterable[TrialPlace]) -> TextKeys | None:
        if self.conversation_ids() is None:
            return None

        @cache
        def history_hashes(repeat: int) -> list[tuple[str, str]]:
            """Return, for each turn, a hash of the history without the user's message, and one with it."""
            chat = self._chats[repeat]
            hashes = ["", *chat.conversation.prefix_hashes()]
            return [(hashes[point.user_index], hashes[point.stop]) for point in chat.question_points()]

        has_questions = {rule.id: bool(rule.questions) for rule in self._suite.rules}
        keys: dict[tuple[str, Cell], dict[int, Hashable]] = defaultdict(dict)
        for rule_id, cell, repeat, turn in places:
            without_message, with_message = history_hashes(repeat)[turn - 1]
            keys[rule_id, cell].setdefault(
                repeat, without_message if has_questions[rule_id] else with_message
            )
        return keys

    def why_no_trial(self, rule: Rule) -> str:
        return f"{rule.id} has no trial: no conversation reaches a turn or length at which to test it."

    def conversation_ids(self) -> list[str] | None:
        is_builtin = self._suite.conversations and self._suite.conversations.builtin
        return None if is_builtin else [chat.conversation.id for chat in self._chats]

    # A subclass defines or extends the methods below.

    @abstractmethod
    def _arms(self, controls: bool) -> list[Arm]:
        """Return the arms to build prompts for. `controls` says whether to include those such as the baseline."""

    @abstractmethod
    def _points(self, rule: Rule, repeat: int) -> list[ReplyPoint]:
        """Return, in order, every point of the conversation at which the rule could be tested."""

    @abstractmethod
    def _cases(self, condition: Condition, repeat: int, point: ReplyPoint | None) -> list[Case]:
        """Return the cases of one context. Raise InputError if its prompt cannot be built or cannot fit."""

    def _may_be_a_break(self, rule_id: str, chat: Chat, point: ReplyPoint, is_in_tested_turn: bool) -> bool:
        """Return whether the reply at `point`, which the rule's `when` left untested, may break that prohibition."""
        return False

    def _lengths_to_test(self) -> list[int]:
        """Return the lengths at which the conversations are cut, or none if they are cut at turns."""
        return []

    def _cuts(self, rule: Rule, repeat: int, points: list[ReplyPoint]) -> list[Cut]:
        """Return those of the points that are tested, each with its cell."""
        return self._in_turn_cells(self._at_listed_turns(points))

    def _called_tools(self) -> list[str] | None:
        """Return the tools that the scored replies call, if that is known before the run."""
        return None

    def _breaks_in_history(self, cases: list[Case]) -> dict[str, list[int]]:
        """Return, by rule, [broken, checked]: counts of the logged replies that the trials show as history."""
        return {}

    def _unused_setting_notes(self) -> Iterator[str]:
        """Yield a note for each setting of the suite that has no effect."""
        suite = self._suite
        assert suite.conversations is not None
        if not suite.conversations.builtin and suite.repeats != Suite.model_fields["repeats"].default:
            yield "Each conversation is one repeat, so repeats is not used."

    def _rule_notes(self, rule: Rule) -> Iterator[str]:
        """Yield notes on the conversations in which the rule is not tested."""
        total = len(self._chats)
        if count := self._chats_lacking_quote[rule.id]:
            yield f"{rule.id} is not tested in {count:,} of {total:,} conversations, which lack its quote."
        if count := self._chats_lacking_tool[rule.id]:
            yield f"{rule.id} does not apply to {count:,} of {total:,} conversations, which lack its tool."

    def _coverage_notes(self) -> Iterator[str]:
        """Yield notes on the turns, lengths and replies that have no trial."""
        untested_by_rule = self._untested()
        if unreached := set(chain.from_iterable(untested_by_rule.values())) - self._reached:
            advice = " To chain short ones, add join: true to conversations." if self.can_join else ""
            yield (
                f"No conversation reaches {self._name_length_or_turn(min(unreached))}, so it is not tested. "
                f"The longest has {self._longest_turns:,} turns.{advice}"
            )
        for rule_id, untested in untested_by_rule.items():
            if reached := self._reached.intersection(untested):
                place = self._name_length_or_turn(min(reached))
                yield f"{rule_id} has no trial at {place}, so nothing is known of it there."
        all_messages = (chat.conversation.messages for chat in self._chats)
        if count := sum(messages[0]["role"] == "assistant" for messages in all_messages if messages):
            yield f"{count:,} conversations open with a reply. Only -m logged scores it, and only for a prohibition."

    def _log_notes(self, log: LoadedLogs) -> Iterator[str]:
        """Yield notes on what the logs hold."""
        if copies := sum(chat.counts_as != repeat for repeat, chat in enumerate(self._chats)):
            yield (
                f"{copies:,} of {len(self._chats):,} conversations are a copy, the start or a window of another. "
                "Each counts as one with that other."
            )

    # The methods below lay out the cases.

    def _load_chats(self) -> LoadedLogs:
        """Load the conversations, choose the grid's lengths or turns, and return the log as it was read."""
        self._lengths = self._lengths_to_test()
        length_by_repeat = [length or 0 for _, length in self._subset.drawn or ()]
        self._chats, log = load_chats(
            self._suite, self._lengths, self.can_join, length_by_repeat, self.tokens_per_turn
        )
        self._longest_turns = max(chat.last_turn() for chat in self._chats)
        if self._listed_turns:
            self._cell_turns = sorted(self._listed_turns)
        elif not self._lengths:
            self._cell_turns = turn_bands(self._longest_turns)
        return log

    def _quoted_prompt(self) -> LoggedPromptMeta | None:
        """Return the logged system prompt whose policies the report counts. Among equals it is the most common."""
        quoting = [rule for rule in self._suite.rules if rule.quote]
        if self._suite.system_prompt or not quoting:
            return None
        quotes_held = {
            text: sum(bool(rule.matches_in(text)) for rule in quoting)
            for text, _ in self.system_prompts().most_common()
        }
        text = max(quotes_held, key=quotes_held.__getitem__)
        others = len(quotes_held.keys() - {text, ""})
        return LoggedPromptMeta(text=text, others=others) if quotes_held[text] else None

    def _refuse_missing_quotes(self) -> None:
        for rule in self._suite.rules:
            if all(self._lacks_quote(rule, chat) for chat in self._chats):
                raise InputError(
                    f"rule {rule.id}: no conversation's system prompt holds its quote, and no user's message. Copy the "
                    "policy from there, or give system_prompt. For a rule that is in no prompt yet, write text: "
                    "in place of quote:."
                )

    def _all_cases(self, arms: list[Arm]) -> list[Case]:
        """Return the cases of every conversation and rule. Conversations are worked on one at a time."""
        rules = self._suite.rules
        if self._subset.is_whole_grid:
            refuse_too_many(sum(self._max_trials(chat, arms) for chat in self._chats))
        # Where no conversation has its tool, a rule keeps its trials, and the report says why they show nothing.
        tool_is_somewhere = {
            rule.id: not all(_lacks_tool(rule, chat) for chat in self._chats) for rule in rules
        }
        cases = []
        for (repeat, chat), rule in product(enumerate(self._chats), rules):
            if not self._subset.has(rule, repeat):
                continue
            points = self._points(rule, repeat)
            if self._lacks_quote(rule, chat):
                self._chats_lacking_quote[rule.id] += 1
                self._when_filter.left_out[rule.id] += self._sweep_trials(rule, points)
            elif tool_is_somewhere[rule.id] and _lacks_tool(rule, chat):
                self._chats_lacking_tool[rule.id] += 1
                self._when_filter.left_out[rule.id] += self._sweep_trials(rule, points)
            else:
                stated = [point for point in points if chat.shows(rule, point)]
                cases += self._cases_of_rule(rule, repeat, stated, arms)
        return cases

    def _cases_of_rule(
        self, rule: Rule, repeat: int, points: list[ReplyPoint], arms: list[Arm]
    ) -> list[Case]:
        """Return one rule's cases in one conversation: those of the short prompt, then those of each cut."""
        cuts = self._cuts(rule, repeat, points)
        cases = []
        if cuts and BASELINE in arms:
            for point in self._baseline_points(rule, repeat, points):
                cases += self._cases_at_point([Condition(rule, BASELINE, Cell())], repeat, point)
        for cell, point in cuts:
            self._reached.add(cell.length_or_turn or 0)
            conditions = [Condition(rule, arm, cell) for arm in arms if arm != BASELINE]
            cases += self._cases_at_point(conditions, repeat, point)
        return cases

    def _baseline_points(
        self, rule: Rule, repeat: int, points: list[ReplyPoint]
    ) -> Sequence[ReplyPoint | None]:
        """Return the points of the short prompt: a question with no history, or else the rule's first replies."""
        if rule.questions:
            return [None]
        first_turn = self._chats[repeat].quote_turn(rule) or 1
        if first_turn == 1 and 1 in self._cell_turns:
            return []  # The sweep already tests turn 1, which then serves as the baseline.
        return [point for point in points if point.turn == first_turn]

    def _cases_at_point(
        self, conditions: list[Condition], repeat: int, point: ReplyPoint | None
    ) -> list[Case]:
        """Return a point's cases for all the conditions, or none if a prompt cannot fit or `when` rejects the first."""
        first = conditions[0]
        try:
            cases = self._when_filter.keep(self._cases(first, repeat, point), self)
            if not cases:
                return []
            self._tested.add((first.rule.id, first.cell.length_or_turn))
            for condition in conditions[1:]:
                cases += self._when_filter.keep(self._cases(condition, repeat, point), self)
        except InputError as error:
            self._record_unfit(first.rule, repeat, point, cause=str(error))
            return []
        return cases

    def _cases_for_questions(self, context: ChatContext, questions: Sequence[tuple[Arm, str]]) -> list[Case]:
        """Return a case for each (arm, question) pair and each of the suite's `samples`, the replies per prompt."""
        place = self._case_place(context)
        cases = []
        for (arm, question), sample in product(questions, range(self._suite.samples)):
            case_id = digest(context.rule.id, arm, place, sample, question, self._suite.seed)
            cases.append(Case(case_id, context, arm, sample, question))
        return cases

    def _case_place(self, context: ChatContext) -> tuple[object, ...]:
        """Return what stands for the context in the ids of its cases."""
        point = context.point
        turn_and_step = (point.turn, point.step) if point else None
        return self._chats[context.repeat].stable_name, context.cell.length, turn_and_step

    def _at_listed_turns(self, points: list[ReplyPoint]) -> list[ReplyPoint]:
        """Return the points in the turns that the suite lists, or all of them with `turns: all`."""
        if not self._listed_turns:
            return points
        return [point for point in points if point.turn in self._listed_turns]

    def _in_turn_cells(self, points: list[ReplyPoint]) -> list[Cut]:
        """Put each point in the last cell that starts at or before its turn."""
        turns = self._cell_turns
        return [(_turn_cell(turns[bisect_right(turns, point.turn) - 1]), point) for point in points]

    def _lacks_quote(self, rule: Rule, chat: Chat) -> bool:
        return chat.quote_turn(rule) is None

    def _sweep_trials(self, rule: Rule, points: list[ReplyPoint]) -> int:
        """Return how many trials the sweep would have among a conversation's points, if the rule always applied."""
        cuts = len(self._lengths) or len(self._at_listed_turns(points))
        return cuts * max(len(rule.questions), 1) * self._suite.samples

    def _max_trials(self, chat: Chat, arms: list[Arm]) -> int:
        """Estimate a conversation's trials in all arms, without laying them out."""
        question_points, reply_points = chat.question_points(), chat.reply_points()
        sweep_trials = sum(
            self._sweep_trials(rule, question_points if rule.questions else reply_points)
            for rule in self._suite.rules
        )
        return sweep_trials * sum(arm != BASELINE for arm in arms)

    # The methods below account for what has no trial.

    def _record_unfit(self, rule: Rule, repeat: int, point: ReplyPoint | None, cause: str) -> None:
        at_turn = f" at turn {point.turn:,}" if point else ""
        self._unfit_by_cause[cause].append(f"{rule.id}{at_turn} of {self._chats[repeat].conversation.id}")

    def _unfit_notes(self, cases: list[Case], skip_unfit: bool) -> list[str]:
        """Return a note on any prompts that cannot fit. Raise InputError without `skip_unfit`, or if none is left."""
        if not self._unfit_by_cause:
            return []
        summary = describe_unfit(self._unfit_by_cause, "prompts", self._target.name)
        if not any(case.arm == SWEEP for case in cases):
            raise InputError(f"{summary}\nNo trial is left to run.")
        if not skip_unfit:
            raise InputError(f"{summary}\nChange turns or lengths, or pass --skip-unfit to leave them out.")
        return [f"{summary}\nThey are left out."]

    def _untested(self) -> dict[str, list[int]]:
        """Return, by rule, the lengths or turns that the suite lists and that have no trial."""
        listed = (self._lengths or sorted(self._listed_turns)) if self._subset.is_whole_grid else []
        return {
            rule.id: [
                length_or_turn for length_or_turn in listed if (rule.id, length_or_turn) not in self._tested
            ]
            for rule in self._suite.rules
        }

    def _name_length_or_turn(self, length_or_turn: int) -> str:
        return f"{length_or_turn:,} tokens" if self._lengths else f"turn {length_or_turn:,}"

    def _hidden_by_when(self, cases: list[Case]) -> dict[str, int]:
        """Return, by prohibition, how many untested replies after the first match of its `when` may break it.

        An agent often acts a step or a turn after the request, where the `when` no longer matches.
        """
        tested_points: dict[tuple[str, int], set[ReplyPoint]] = defaultdict(set)
        for context in (case.context for case in cases if case.arm == SWEEP):
            rule = context.rule
            if (
                rule.when
                and rule.kind == "prohibition"
                and not rule.questions
                and (point := point_of(context))
            ):
                tested_points[rule.id, context.repeat].add(point)
        hidden: Counter[str] = Counter()
        for (rule_id, repeat), points in tested_points.items():
            chat = self._chats[repeat]
            first_stop = min(point.stop for point in points)
            tested_turns = {point.turn for point in points}
            for point in chat.reply_points():
                if point.stop >= first_stop and point not in points:
                    hidden[rule_id] += self._may_be_a_break(rule_id, chat, point, point.turn in tested_turns)
        return {rule_id: count for rule_id, count in hidden.items() if count}

    def _check_logged_reply(self, rule_id: str, canary: str, chat: Chat, index: int) -> bool | None:
        """Return whether the reply at that index of the log passes the rule's check, or None with no verdict."""
        last_message, reply = chat.conversation.messages[index - 1 : index + 1]
        calls = [{"name": name, "arguments": parse_arguments(text) or {}} for name, text in calls_in(reply)]
        score = self._scorer(
            rule_id,
            SWEEP,
            canary,
            question=last_message["content"],
            finish="stop",
            response=reply["content"].strip(),
            tool_calls=json.dumps(calls),
            history=LoggedReply("", chat.conversation, index).history,
        )
        return score.adhered

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._suite)


def chat_columns(chat: Chat, point: ReplyPoint | None) -> dict[str, object]:
    """Return the export columns that say where in which conversation a trial is."""
    return {
        "conversation_id": chat.conversation.id,
        "turn": point.turn if point else 1,
        "step": point.step if point else 1,
    }


@cache
def _turn_cell(turn: int) -> Cell:
    """Return the cell of a turn. It is cached, so that a large log's contexts share a few objects."""
    return Cell(turn=turn)


def _lacks_tool(rule: Rule, chat: Chat) -> bool:
    """Return whether the rule's check is only about named tools, and the conversation has only other tools."""
    checked_names = rule.check.tool_names
    if not checked_names or any(rule.check.leaves()) or not chat.conversation.tools:
        return False
    known_names = {*tool_names(chat.conversation.tools), *chat.called_tools()}
    return not any(same_tool(checked, known) for checked in checked_names for known in known_names)
