"""Contexts in which a conversation comes between the rule and the reply."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product

import numpy as np

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chats import Chat, Point
from attnprobe_harness.contexts.replay import Replay
from attnprobe_harness.contexts.source import ContextSource, PlannedCases, TextKeys, TrialPlace
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.placement import PLACEMENT_VERSION
from attnprobe_harness.prompts.prompt import LoggedReply, Prompt
from attnprobe_harness.prompts.steered import ready_to_steer
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP, Arm, side_questions
from attnprobe_harness.trials.case import Case, Condition, Context
from attnprobe_harness.trials.cell import Cell

LOGGED_MESSAGE = ""  # as a question: the log's own
NO_TOKENS = np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True, eq=False)
class ChatContext(Context):
    point: Point | None = None  # None for a question with no history


class ConversationContexts(ContextSource):
    """What the sources of conversations share. Each repeat is one conversation."""

    def __init__(self, suite: Suite, chats: list[Chat]) -> None:
        self._suite = suite
        self.chats = chats

    def history(self, case: Case) -> list[Message]:
        assert isinstance(case.context, ChatContext)
        whole, point = self.chats[case.context.repeat].conversation, case.context.point
        system = [{"role": "system", "content": whole.system}] if whole.system else []
        if not case.question and point:
            return [*system, *whole.messages[: point.stop]]
        earlier = whole.messages[: point.asked if point else 0]
        return [*system, *earlier, {"role": "user", "content": case.last_message}]

    def system_prompts(self) -> Counter[str]:
        return Counter(chat.conversation.system for chat in self.chats)

    def conversation_ids(self) -> list[str] | None:
        is_generated = self._suite.conversations and self._suite.conversations.builtin
        return None if is_generated else [chat.conversation.id for chat in self.chats]

    def text_keys(self, planned: PlannedCases, places: Iterable[TrialPlace]) -> TextKeys | None:
        if self.conversation_ids() is None:
            return None

        @cache
        def prefixes(repeat: int) -> list[tuple[str, str]]:
            """Return, for each turn, a hash of the history without the user's message, and one with it."""
            hashes = ["", *self.chats[repeat].conversation.prefix_hashes()]
            return [(hashes[point.asked], hashes[point.stop]) for point in self.chats[repeat].questions()]

        asks_its_own = {rule.id: bool(rule.questions) for rule in self._suite.rules}
        keys: dict[tuple[str, Cell], dict[int, Hashable]] = defaultdict(dict)
        for rule_id, cell, repeat, turn in places:
            without_message, with_message = prefixes(repeat)[turn - 1]
            keys[rule_id, cell].setdefault(repeat, without_message if asks_its_own[rule_id] else with_message)
        return keys


class ChatContexts(ConversationContexts):
    """A repeat is a conversation. They are worked on one at a time."""

    def __init__(
        self, suite: Suite, tokenizer: Tokenizer, settings: Sequence[object], chats: list[Chat]
    ) -> None:
        super().__init__(suite, chats)
        self._tokenizer = tokenizer
        self._recipe = digest(
            PLACEMENT_VERSION, settings, tokenizer.fingerprint, suite.seed, *suite.fixes_version
        )
        systems = digest(sorted({chat.conversation.system for chat in chats}), suite.tools)
        self._versions = {
            rule.id: digest(systems, rule.text, rule.quote, *rule.wordings, *suite.fixes_version)
            for rule in suite.rules
        }
        self._trunks: dict[object, int] = {}
        self._replay = lru_cache(maxsize=1)(lambda repeat: Replay(suite, tokenizer, chats[repeat], repeat))

    def cases(self, condition: Condition, repeat: int, point: Point | None) -> list[Case]:
        """Raises InputError where the chat template refuses the prompt."""
        rule, arm, replay = condition.rule, condition.arm, self._replay(repeat)
        scene = replay.scene(condition)
        if not (length := replay.length(scene, point)):
            return []
        chat, system = replay.chat, replay.system(scene)
        asked = [(arm, question) for question in rule.questions or [LOGGED_MESSAGE]]
        if arm.has_side_questions and (point is None or point.follows_the_user):
            asked += side_questions(self._suite, rule, repeat)
        trunk = self._trunks.setdefault((system.text, scene.in_prose), len(self._trunks))
        last = chat.conversation.messages[point.stop - 1]["content"] if point else ""
        text = digest(
            system.text, point and point.stop, replay.lead_in(scene, point), scene.in_prose and length
        )
        context = ChatContext(
            *(rule, arm, condition.cell, repeat),
            label=_label(condition, chat, point),
            canary=scene.canary,
            prompt_version=self._versions[rule.id],
            config_hash=digest(self._recipe, chat.key, text, system.rule, scene.canary),
            columns=_columns(chat, point),
            text=f"{text} {bool(rule.questions)}",
            length=length,
            prefix_id=trunk,
            shared_prefix_tokens=max(
                length - max(len(replay.tokenizer.encode(question).ids) for _, question in asked), 0
            ),
            has_shared_prefix=True,
            shared=True,
            last_message=last,
            steering=scene.fixes.steering(replay.rules(scene)),
            point=point,
        )
        return _cases(self._suite, chat, context, asked)

    def length(self, rule: Rule, repeat: int, point: Point) -> int:
        """Of the sweep's prompt with no fix, so that a fix is tested at the very same turns."""
        replay = self._replay(repeat)
        return replay.length(replace(replay.scene(Condition(rule, SWEEP, Cell())), with_fixes=False), point)

    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        assert isinstance(context, ChatContext)
        replay = self._replay(context.repeat)
        scene = replay.scene(context)
        if scene.in_prose:
            asked = [replay.history(scene, context.point, question)[-1]["content"] for question in questions]
            built = replay.placer.place(replay.frame(scene, context.point), context.length, None, asked)
        else:
            histories = [replay.history(scene, context.point, question) for question in questions]
            built = replay.prompter.prompts(replay.system(scene), histories, asked=any(questions))
        return ready_to_steer(built, context.steering, context.canary, replay.tokenizer)


class LoggedContexts(ConversationContexts):
    """Of the replies that the logs hold. No prompt is built, so the work is linear in the logs' size."""

    def __init__(self, suite: Suite, chats: list[Chat]) -> None:
        super().__init__(suite, chats)
        self._versions = {rule.id: digest(suite.system_prompt, rule.text, rule.quote) for rule in suite.rules}

    def cases(self, condition: Condition, repeat: int, point: Point | None) -> list[Case]:
        assert point is not None
        chat, version = self.chats[repeat], self._versions[condition.rule.id]
        context = ChatContext(
            *(condition.rule, condition.arm, condition.cell, repeat),
            label=condition.rule.id,
            canary="",
            prompt_version=version,
            config_hash=chat.key + version,
            columns=_columns(chat, point),
            text=str(point.stop),
            length=0,
            prefix_id=0,
            shared_prefix_tokens=0,
            has_shared_prefix=False,
            shared=True,
            last_message=chat.conversation.messages[point.stop - 1]["content"] if point.stop else "",
            point=point,
        )
        return _cases(self._suite, chat, context, [(condition.arm, LOGGED_MESSAGE)])

    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        assert isinstance(context, ChatContext) and context.point is not None
        # A log of requests holds each reply many times.
        chat = self.chats[self.chats[context.repeat].whole]
        return [
            Prompt(
                [],
                NO_TOKENS,
                NO_TOKENS,
                None,
                {},
                "",
                logged=LoggedReply(chat.key, chat.conversation, context.point.stop),
            )
        ]


def _cases(suite: Suite, chat: Chat, context: ChatContext, asked: Sequence[tuple[Arm, str]]) -> list[Case]:
    point = context.point
    place = chat.name, context.cell.length, point and (point.turn, point.step)
    return [
        Case(
            digest(context.rule.id, arm, place, sample, question, suite.seed), context, arm, sample, question
        )
        for (arm, question), sample in product(asked, range(suite.samples))
    ]


def _columns(chat: Chat, point: Point | None) -> dict[str, object]:
    return {
        "conversation_id": chat.conversation.id,
        "turn": point.turn if point else 1,
        "step": point.step if point else 1,
    }


def _label(condition: Condition, chat: Chat, point: Point | None) -> str:
    place = f"at turn {point.turn:,} of {chat.conversation.id}" if point else "with no history"
    return f"{condition.rule.id} {place}" + (
        "" if condition.arm in (SWEEP, BASELINE) else f", {condition.arm} arm"
    )
