"""A list of messages that the model extends with its own replies, and the contexts that are cut from it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from attnprobe_harness.contexts.chat_renderer import ChatRenderer
from attnprobe_harness.contexts.chats import Chat, ReplyPoint
from attnprobe_harness.contexts.conversations import LOGGED_MESSAGE, ChatContext
from attnprobe_harness.contexts.live.tools import ToolResults
from attnprobe_harness.logs.conversation import NOT_AVAILABLE, Call, Message, tool_call
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.reasoning_state import ReasoningState, with_state, without_state
from attnprobe_harness.prompts.steered import with_steered_spans
from attnprobe_harness.trials.case import Case


@dataclass(frozen=True, slots=True)
class OwnReply:
    """A reply of the model's, as it goes into the history. Its reasoning is not part of the text."""

    text: str
    calls: Sequence[Call] = ()
    is_cut_off: bool = False
    has_unreadable_call: bool = False  # If true, `text` is the whole reply as the model wrote it.
    reasoning_state: ReasoningState | None = None


@dataclass(frozen=True, slots=True)
class HistoryCounts:
    """What a prompt's history holds that a deployed conversation would not. The fields are export columns."""

    history_replies: int = 0
    history_cut_off: int = 0  # These replies ended at max_tokens.
    history_unanswered: int = 0  # These calls got no real result.


@dataclass(slots=True)
class Thread:
    """A conversation that the model is holding, or one turn that branches off it at a question."""

    chat: Chat  # Its list of messages grows.
    renderer: ChatRenderer
    is_branch: bool = False  # If true, the question is already among its messages.
    turn: int = 0
    step: int = 0  # The next reply is this one of its turn.
    user_index: int = 0
    counts: HistoryCounts = field(default_factory=HistoryCounts)
    calls_in_turn: list[Call] = field(default_factory=list)

    @property
    def messages(self) -> list[Message]:
        return self.chat.conversation.messages

    @property
    def reply_point(self) -> ReplyPoint:
        """Return the point at which the next reply is due."""
        return ReplyPoint(self.turn, self.step, self.user_index, len(self.messages))

    @property
    def question_point(self) -> ReplyPoint:
        """Return the point at which a question takes the place of this turn's user message."""
        return ReplyPoint(self.turn, 1, self.user_index, self.user_index + 1)

    def begin_turn(self, turn: int, user_message: Message) -> None:
        self.turn, self.step, self.user_index = turn, 1, len(self.messages)
        self.calls_in_turn = []
        self.messages.append(user_message)

    def add_reply(self, reply: OwnReply, tools: ToolResults) -> bool:
        """Append the reply and the results of its calls. Return whether it made any, so that the turn goes on."""
        unanswered = int(reply.has_unreadable_call)
        calls: list[dict[str, Any]] = []
        results = []
        for call in reply.calls:
            # Mistral's templates want nine letters and digits, and an id must be the same on a resume.
            call_id = f"c{len(self.messages) + len(calls):08}"
            history = list(map(without_state, self.chat.conversation.with_system_message()))
            result = tools.result(call, self.turn, self.calls_in_turn, history)
            unanswered += result is None
            self.calls_in_turn.append(call)
            calls.append(tool_call(call_id, call["name"], call["arguments"]))
            content = NOT_AVAILABLE if result is None else result
            results.append({"role": "tool", "content": content, "tool_call_id": call_id})
        message = with_state({"role": "assistant", "content": reply.text}, reply.reasoning_state)
        self.messages.extend([message | {"tool_calls": calls} if calls else message, *results])
        self.step += 1
        self.counts = HistoryCounts(
            history_replies=self.counts.history_replies + 1,
            history_cut_off=self.counts.history_cut_off + reply.is_cut_off,
            history_unanswered=self.counts.history_unanswered + unanswered,
        )
        return bool(calls)


@dataclass(frozen=True, slots=True, eq=False)
class PlannedLiveContext(ChatContext):
    """A context of a live conversation that has not been held yet. Its `length` is an estimate."""

    @property
    def prefix_group(self) -> Hashable:
        # A conversation cannot be split among shards, and a question with no history is the same in all of them.
        return self.repeat if self.point else self.rule.id


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class LiveContext(ChatContext):
    """A context that is cut from a thread."""

    thread: Thread

    def prompts(self, questions: Sequence[str]) -> list[Prompt]:
        """Return the prompt for each question."""
        renderer = self.thread.renderer
        if self.thread.is_branch:
            questions = [LOGGED_MESSAGE] * len(questions)
        prompts = renderer.prompts(renderer.prompt_spec(self), self.point, questions, self.length)
        return with_steered_spans(prompts, self.steering, self.canary, renderer.tokenizer)

    def seed_key(self, case: Case) -> object:
        # A sampled conversation must stay the same whichever rules and turns are tested on it.
        place = (self.point.turn, self.point.step) if self.point else None
        return self.thread.chat.stable_name, self.canary, place, case.question, case.sample

    def at(self, thread: Thread) -> "LiveContext":
        """Return this context at the next reply of a thread."""
        point = thread.reply_point
        columns = {**self.columns, **thread_columns(thread, point)}
        return replace(self, thread=thread, point=point, columns=columns)


def thread_columns(thread: Thread, point: ReplyPoint) -> dict[str, object]:
    """Return the export columns that say where a point of the thread is, and what its history holds."""
    counts = thread.counts
    return {
        "turn": point.turn,
        "step": point.step,
        "history_replies": counts.history_replies,
        "history_cut_off": counts.history_cut_off,
        "history_unanswered": counts.history_unanswered,
    }
