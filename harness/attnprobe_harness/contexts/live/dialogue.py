"""Holds one live conversation: it says which replies to ask for next, and goes on as they come. It calls no model.

The planned cases say where the conversation is tested. A rule's questions branch off at those turns, and leave the
conversation as it was. Every other reply is kept as a trial of the arm `history`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chat_renderer import ChatRenderer, CompactHistory
from attnprobe_harness.contexts.chats import Chat, ReplyPoint
from attnprobe_harness.contexts.conversations import LOGGED_MESSAGE, point_of
from attnprobe_harness.contexts.live.script import (
    ScriptedTurn,
    opening_messages,
    scripted_turns,
    with_messages,
)
from attnprobe_harness.contexts.live.simulated_user import user_request
from attnprobe_harness.contexts.live.slip import Slip
from attnprobe_harness.contexts.live.thread import (
    HistoryCounts,
    LiveContext,
    OwnReply,
    Thread,
    thread_columns,
)
from attnprobe_harness.contexts.live.tools import ToolResults
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.prompt_spec import PromptSpec
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.trials.arms import HISTORY, NEUTRAL, REMINDER, SWEEP
from attnprobe_harness.trials.case import Case, Condition, Context, by_context, later_case_id
from attnprobe_harness.trials.cell import Cell

REACHED_SHARE = 0.9  # A length is tested at the first turn whose prompt has this share of it.


@dataclass(frozen=True, slots=True)
class DialogueSetup:
    """What a dialogue needs besides its log and its cases."""

    suite: Suite
    tokenizer: Tokenizer
    conditions: dict[str, WhenCondition]  # These are the rules' `when`, by the rule's id.
    tools: ToolResults
    compact: CompactHistory | None
    user: Target | None  # This model plays the user, if one does.
    slips: Mapping[int, Slip]  # By turn, these exchanges take the place of the conversation's own.


@dataclass(frozen=True, slots=True, eq=False)
class Ask:
    """A reply that a dialogue needs."""

    case: Case
    # If true, the conversation goes on from this reply. Other cases are scored on it, and its own is not stored.
    leads: bool = False
    then: Callable[[OwnReply], None] | None = None  # This is called if the reply holds an answer.


class Dialogue:
    """One conversation of the model's, for all the planned cases that share its system prompt."""

    def __init__(self, setup: DialogueSetup, logged: Chat, cases: Sequence[Case]) -> None:
        first = cases[0].context
        self.key = digest(first.repeat, first.config_hash)
        self._setup = setup
        self._logged = logged
        self._repeat = first.repeat
        self._script = scripted_turns(logged.conversation)
        self._thread = self._new_thread(opening_messages(logged.conversation))
        self._planned_tokens = max(case.context.length for case in cases)
        self._arm = first.arm if first.arm.has_own_conversation else SWEEP
        # Each rule's first context is the pattern for its trials of the history.
        self._contexts_by_rule = {case.context.rule.id: case.context for case in reversed(cases)}
        self._ahead = [case for case in cases if point_of(case.context)]  # These are not due yet.
        self._in_turn: list[Case] = []  # These are scored on each reply of the present turn.
        self._asks: list[Ask] = []
        # Prose has no prefix in common with the conversation, so it waits until that one's cache is done with.
        self._after_the_end: list[Ask] = []
        self._new_cases: list[Case] = []
        self._dropped_ids: list[str] = []
        self._awaits_user = False
        self._ask_questions([case for case in cases if not point_of(case.context)], point=None)
        self._next_turn()

    def take_asks(self) -> list[Ask]:
        """Return the replies that are needed now. There are none once it has ended, or while it awaits the user."""
        if not self._asks and not self._awaits_user:
            self._asks, self._after_the_end = self._after_the_end, []
        asks, self._asks = self._asks, []
        return asks

    def take_case_changes(self) -> tuple[list[Case], list[str]]:
        """Return the cases that have come up since the last call, and the ids of planned ones that will not."""
        changes = self._new_cases, self._dropped_ids
        self._new_cases, self._dropped_ids = [], []
        return changes

    @property
    def is_finished(self) -> bool:
        return not (self._asks or self._after_the_end or self._awaits_user)

    @property
    def has_asks(self) -> bool:
        """Return whether the model under test has something to answer."""
        return bool(self._asks or (self._after_the_end and not self._awaits_user))

    @property
    def expected_tokens(self) -> int:
        """Return about how long the conversation will get, which is at least as long as it is."""
        return max(self._planned_tokens, self._thread.renderer.last_length)

    def take_user_request(self) -> Request | None:
        """Return the request for the simulated user's next message, if that is what it waits for."""
        if not self._awaits_user or self._setup.user is None:
            return None
        self._awaits_user = False  # If no message comes, the conversation ends here.
        return user_request(
            self._setup.user, self._logged.conversation, self._thread.messages, self._setup.suite.seed
        )

    def add_user_message(self, text: str) -> None:
        """Go on with the message that the simulated user wrote."""
        if not self._play_turn({"role": "user", "content": text}):
            self._next_turn()

    def _new_thread(self, messages: list[Message]) -> Thread:
        setup = self._setup
        chat = with_messages(self._logged, messages)
        renderer = ChatRenderer(setup.suite, setup.tokenizer, chat, self._repeat, setup.compact, self._logged)
        return Thread(chat, renderer)

    def _next_turn(self) -> None:
        """Play the script until a reply or the simulated user is needed, or no case is left ahead."""
        while self._ahead and self._thread.turn < len(self._script):
            message = self._script[self._thread.turn].user_message
            holds_a_rule = any(
                rule.quote and rule.matches_in(message["content"]) for rule in self._setup.suite.rules
            )
            if slip := self._setup.slips.get(self._thread.turn + 1):
                message = {"role": "user", "content": slip.message}
            elif self._setup.user and self._thread.turn and not holds_a_rule:
                self._awaits_user = True
                return
            if self._play_turn(message):
                return
        # These are left only where the conversation ends short of a length.
        self._dropped_ids += [case.id for case in self._ahead]
        self._ahead = []

    def _play_turn(self, user_message: Message) -> bool:
        """Add the user's message, and ask what is due. Return whether the next turn has to wait, or cannot come."""
        thread = self._thread
        follows_a_result = bool(thread.messages) and thread.messages[-1]["role"] == "tool"
        scripted = self._script[thread.turn]
        thread.begin_turn(thread.turn + 1, user_message)
        thread.messages.extend(scripted.before_reply)
        if follows_a_result and not self._can_be_rendered():
            return True
        if slip := self._setup.slips.get(thread.turn):
            self._in_turn = []
            thread.messages.extend(slip.steps)
            self._add_reply(OwnReply(slip.reply, slip.calls))
            return True
        due = self._take_due_cases(scripted)
        self._ask_questions([case for case in due if case.question != LOGGED_MESSAGE], thread.question_point)
        on_the_message = [case for case in due if case.question == LOGGED_MESSAGE]
        self._ask_after_prose([case for case in on_the_message if case.arm == NEUTRAL], thread.reply_point)
        self._in_turn = [case for case in on_the_message if case.arm != NEUTRAL]
        if scripted.gets_reply and (self._in_turn or self._ahead):
            self._ask_next_reply()
            return True
        return False

    def _can_be_rendered(self) -> bool:
        """Return whether the chat template takes a user's message after a turn that was stopped at `max_steps`."""
        rule = next(iter(self._contexts_by_rule.values())).rule
        try:
            self._thread.renderer.length(self._prompt_spec(rule), self._thread.reply_point)
        except InputError:
            return False
        return True

    def _take_due_cases(self, scripted: ScriptedTurn) -> list[Case]:
        """Return the planned cases of the turn that has just begun, and take them off those ahead."""
        thread = self._thread

        def is_due(context: Context) -> bool:
            if not context.cell.length:
                point = point_of(context)
                return point is not None and point.turn == thread.turn
            rule = context.rule
            point = thread.question_point if rule.questions else thread.reply_point
            if not (rule.questions or scripted.gets_reply) or not self._logged.shows(rule, point):
                return False
            # The prompt is measured with no fix, as it is when the logs are replayed.
            prompt_spec = replace(self._prompt_spec(rule), with_fixes=False)
            return thread.renderer.length(prompt_spec, point) >= REACHED_SHARE * context.cell.length

        due: list[Case] = []
        ahead: list[Case] = []
        for context, cases in by_context(self._ahead).items():
            (due if is_due(context) else ahead).extend(cases)
        self._ahead = ahead
        return due

    def _ask_questions(self, cases: list[Case], point: ReplyPoint | None) -> None:
        """Ask each case's question in place of the user's message or, with no point, in a prompt with no history."""
        kept = self._where_applicable(cases, point)
        self._ask_after_prose([case for case in kept if case.arm == NEUTRAL], point)
        for case in self._at_point([case for case in kept if case.arm != NEUTRAL], point):
            goes_on = case.context.rule.is_followed_through and not case.arm.is_side_question
            counts = self._thread.counts if point else HistoryCounts()
            self._ask(case, then=partial(self._branch_off, case, counts) if goes_on else None)

    def _ask_after_prose(self, cases: list[Case], point: ReplyPoint | None) -> None:
        """Plan the neutral control's cases, whose prompts have prose as long as the history has turned out."""
        renderer = self._thread.renderer
        for context, context_cases in by_context(
            self._at_point(self._where_applicable(cases, point), point)
        ).items():
            if length := renderer.length(renderer.prompt_spec(context), point):
                measured = replace(context, length=length)
                self._after_the_end += [Ask(replace(case, context=measured)) for case in context_cases]
            else:
                self._dropped_ids += [case.id for case in context_cases]

    def _branch_off(self, case: Case, counts: HistoryCounts, reply: OwnReply) -> None:
        """Follow the reply to a question through its tool calls, in a thread of its own."""
        if not reply.calls:
            return
        context, point = case.context, point_of(case.context)
        branch = self._new_thread(self._thread.messages[: point.user_index] if point else [])
        branch.is_branch, branch.counts = True, counts
        renderer = self._thread.renderer
        question = renderer.question_message(renderer.prompt_spec(context), point, case.last_message)
        branch.begin_turn(point.turn if point else 1, {"role": "user", "content": question})
        self._go_on_in_branch(case, branch, reply)

    def _go_on_in_branch(self, first: Case, branch: Thread, reply: OwnReply) -> None:
        if branch.add_reply(reply, self._setup.tools) and branch.step <= self._setup.suite.max_steps:
            assert isinstance(first.context, LiveContext)
            case_id = later_case_id(first.id, branch.turn, branch.step)
            case = replace(first, id=case_id, context=first.context.at(branch))
            self._new_cases.append(case)
            self._ask(case, then=partial(self._go_on_in_branch, first, branch))

    def _ask_next_reply(self) -> None:
        """Ask for the conversation's next reply, with the cases that are scored on it."""
        point = self._thread.reply_point
        planned = self._in_turn if point.step == 1 else []
        later = [*(self._in_turn if point.step > 1 else []), *self._cases_that_cover_this_turn()]
        later = [replace(case, id=later_case_id(case.id, point.turn, point.step)) for case in later]
        unplanned = self._at_point([case for case in later if self._applies(case, point)], point)
        tested = [*self._at_point(self._where_applicable(planned, point), point), *unplanned]

        tested_rule_ids = {case.context.rule.id for case in tested if case.arm.is_the_conversation}
        history = [
            self._history_case(context, point)
            for rule_id, context in self._contexts_by_rule.items()
            if self._arm == SWEEP
            and rule_id not in tested_rule_ids
            and self._logged.has_stated(context.rule, point.turn)
        ]
        self._new_cases += [*unplanned, *history]
        lead = self._history_case(next(iter(self._contexts_by_rule.values())), point)
        self._asks.append(Ask(lead, leads=True, then=self._add_reply))
        for case in (*tested, *history):
            self._ask(case)

    def _cases_that_cover_this_turn(self) -> Iterator[Case]:
        """Yield a prohibition's cases of the next listed turn, which stands for the unlisted ones before it."""
        thread, listed = self._thread, self._setup.suite.turns
        if not isinstance(listed, tuple) or thread.turn in listed:
            return
        next_listed = next((turn for turn in listed if turn > thread.turn), None)
        for case in self._ahead:
            rule = case.context.rule
            is_on_every_reply = (
                rule.kind == "prohibition" and not rule.questions and case.arm in (SWEEP, REMINDER)
            )
            is_next = case.context.cell.turn == next_listed
            if is_on_every_reply and is_next and self._logged.shows(rule, thread.reply_point):
                yield case

    def _add_reply(self, reply: OwnReply) -> None:
        thread = self._thread
        if thread.add_reply(reply, self._setup.tools) and thread.step <= self._setup.suite.max_steps:
            self._ask_next_reply()
        else:
            thread.messages.extend(self._script[thread.turn - 1].after_reply)
            self._next_turn()

    def _ask(self, case: Case, then: Callable[[OwnReply], None] | None = None) -> None:
        self._asks.append(Ask(case, then=then))

    def _history_case(self, pattern: Context, point: ReplyPoint) -> Case:
        """Return the case that keeps the conversation's own reply at this point, for the rule of `pattern`."""
        context = self._live_context(replace(pattern, arm=self._arm, cell=Cell()), point)
        first_id = digest(pattern.rule.id, HISTORY, self._logged.stable_name, self._setup.suite.seed)
        return Case(later_case_id(first_id, point.turn, point.step), context, HISTORY, 0, LOGGED_MESSAGE)

    def _at_point(self, cases: list[Case], point: ReplyPoint | None) -> list[Case]:
        """Return the planned cases with contexts that are cut from the conversation as it now is."""
        contexts = {context: self._live_context(context, point) for context in by_context(cases)}
        return [replace(case, context=contexts[case.context]) for case in cases]

    def _live_context(self, planned: Context, point: ReplyPoint | None) -> LiveContext:
        thread = self._thread
        prompt_spec = thread.renderer.prompt_spec(planned)
        values = {field.name: getattr(planned, field.name) for field in fields(Context)}
        values["steering"] = prompt_spec.fixes.steering(thread.renderer.fixable_rules(prompt_spec))
        values["fixed_rules"] = thread.renderer.fixed_rules(prompt_spec, point)
        if point:
            values["columns"] = {**planned.columns, **thread_columns(thread, point)}
            values["last_message"] = thread.messages[point.stop - 1]["content"]
            values["label"] = f"{planned.rule.id} at turn {point.turn:,} of {thread.chat.conversation.id}"
        return LiveContext(**values, point=point, thread=thread)

    def _where_applicable(self, cases: list[Case], point: ReplyPoint | None) -> list[Case]:
        """Return the planned cases that their rule's `when` lets through, and drop the others from the run."""
        by_verdict = defaultdict(list)
        for case in cases:
            by_verdict[self._applies(case, point)].append(case)
        self._dropped_ids += [case.id for case in by_verdict[False]]
        return by_verdict[True]

    def _applies(self, case: Case, point: ReplyPoint | None) -> bool:
        """Return whether the rule's `when` passes the case's last message. A side question goes with the others."""
        context = case.context
        rule, messages = context.rule, self._thread.messages
        if not rule.when:
            return True
        system = self._thread.chat.conversation.with_system_message()[: -len(messages) or None]
        questions = (rule.questions or [LOGGED_MESSAGE]) if case.arm.is_side_question else [case.question]
        for question in questions:
            if point and question == LOGGED_MESSAGE:
                history = messages[: point.stop]
            else:
                asked = replace(case, question=question).last_message
                history = [*messages[: point.user_index if point else 0], {"role": "user", "content": asked}]
            if self._setup.conditions[rule.id](
                history[-1]["content"], context.canary, [*system, *history].copy
            ):
                return True
        return False

    def _prompt_spec(self, rule: Rule) -> PromptSpec:
        return self._thread.renderer.prompt_spec(Condition(rule, self._arm, Cell()))
