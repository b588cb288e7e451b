"""One conversation as one model reads it: its system prompt, its history, and prose in the history's place."""

from dataclasses import replace
from functools import cached_property

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chats import Chat, Point
from attnprobe_harness.hashing import seed_from
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.canary import canary
from attnprobe_harness.prompts.chat import ChatPrompter, SystemPrompt
from attnprobe_harness.prompts.history import as_text, defused
from attnprobe_harness.prompts.layout import AFTER, BEFORE, QUESTION, RULE, Layout, Part
from attnprobe_harness.prompts.padding import padding_for
from attnprobe_harness.prompts.placement import Frame, Placer, UnfitError
from attnprobe_harness.prompts.prompt_spec import PromptSpec, fill_in, turns_around
from attnprobe_harness.prompts.stream import FillerStream
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.trials.case import Condition


class Replay:
    def __init__(self, suite: Suite, tokenizer: Tokenizer, chat: Chat, repeat: int) -> None:
        self._suite, self.chat, self._repeat, self._canary = suite, chat, repeat, canary(suite.seed, repeat)
        self.tokenizer = tokenizer.with_tools(defused(tokenizer, chat.conversation.tools))
        self.prompter = ChatPrompter(self.tokenizer)
        self._messages: list[Message] = []  # as far as they have been needed
        self._systems: dict[tuple[str, bool, bool], SystemPrompt] = {}
        self._rules: dict[str, list[Rule]] = {}
        self._counters: dict[str, ChatPrompter] = {}  # by system prompt, since each remembers its last text
        self._lengths: dict[object, int] = {}

    @cached_property
    def placer(self) -> Placer:
        seed = seed_from("filler", self._suite.seed, self._repeat)
        stream = FillerStream(self._suite.filler.open(), seed, self.tokenizer)
        return Placer(stream, padding_for(self.tokenizer), seed)

    def scene(self, condition: Condition) -> PromptSpec:
        return condition.arm.change(
            PromptSpec(self._suite, condition.rule.worded(self._repeat), self._canary, self.tokenizer)
        )

    def system(self, scene: PromptSpec) -> SystemPrompt:
        if (key := (scene.rule.id, scene.has_rule, scene.with_fixes)) not in self._systems:
            system = self._unarranged(scene)
            if not scene.has_rule:
                system = system.without(scene.rule)
            elif scene.with_fixes and self._suite.fixes:
                system = system.with_fixes(scene.fixes, scene.rule, self.rules(scene))
            self._systems[key] = system.filled_in(self._canary, self.tokenizer)
        return self._systems[key]

    def rules(self, scene: PromptSpec) -> list[Rule]:
        """Those that the conversation has, and that a fix can so act on."""
        if scene.rule.id not in self._rules:
            whole = replace(scene, has_rule=True, with_fixes=True)
            texts = self.chat.conversation.system, self._unarranged(whole).text
            worded = (rule.worded(self._repeat) for rule in self._suite.rules if self._suite.fixes)
            self._rules[scene.rule.id] = [rule for rule in worded if any(map(rule.found_in, texts))]
        return self._rules[scene.rule.id]

    def lead_in(self, scene: PromptSpec, point: Point | None) -> str:
        fixes = scene.fixes
        tokens = (
            self.length(replace(scene, with_fixes=False, in_prose=False), point)
            if fixes.depends_on_length
            else 0
        )
        return scene.lead_in(
            fixes.draft("", self.rules(scene), tokens, point.turn if point else 1).before_question
        )

    def _unarranged(self, scene: PromptSpec) -> SystemPrompt:
        suite = self._suite
        rules = [scene.rule] if suite.rules_apart else [rule.worded(self._repeat) for rule in suite.rules]
        return SystemPrompt.of(scene.fixes.base_prompt(self.chat.conversation.system), scene.rule, rules)

    def history(self, scene: PromptSpec, point: Point | None, question: str) -> list[Message]:
        """With no `question`, the log's own message stays."""
        asked, stop = (point.asked, point.stop) if point else (0, 0)
        unread = self.chat.conversation.messages[len(self._messages) : stop]
        self._messages += (as_text(self.tokenizer, message) for message in unread)
        text = fill_in(question, self._canary, self.tokenizer) or self._messages[asked]["content"]
        if lead_in := self.lead_in(scene, point):
            text = f"{fill_in(lead_in, self._canary, self.tokenizer)}\n\n{text}"
        return [*self._messages[:asked], {"role": "user", "content": text}, *self._messages[asked + 1 : stop]]

    def length(self, scene: PromptSpec, point: Point | None) -> int:
        """With the longest question. It is 0 where prose cannot stand in for the history."""
        system = self.system(scene)
        key = system.text, point, scene.rule.questions, self.lead_in(scene, point)
        if key not in self._lengths:
            counter = self._counters.setdefault(system.text, ChatPrompter(self.tokenizer))
            histories = (self.history(scene, point, question) for question in scene.rule.questions or [""])
            self._lengths[key] = max(counter.length(system, history) for history in histories)
        if scene.in_prose and (key, "prose") not in self._lengths:
            self._lengths[key, "prose"] = self._lengths[key] * self._has_room(
                scene, point, self._lengths[key]
            )
        return self._lengths[(key, "prose") if scene.in_prose else key]

    def frame(self, scene: PromptSpec, point: Point | None) -> Frame:
        system = self.system(scene)
        start, stop = system.rule or (0, 0)
        parts = [Part(system.text[:start]), Part(system.text[start:stop], RULE), Part(system.text[stop:])]
        before, after, question = ([Part("", label)] for label in (BEFORE, AFTER, QUESTION))
        layout = Layout(
            turns_around(self.tokenizer, "history", [parts], [before, after], [question]), None, RULE
        )
        asked = [self.history(scene, point, one)[-1]["content"] for one in scene.rule.questions or [""]]
        return Frame.of(layout, self.tokenizer, asked)

    def _has_room(self, scene: PromptSpec, point: Point | None, length: int) -> bool:
        """A tool's result answers a call, so only a user's message can follow prose."""
        if point is None or point.turn == 1 or not point.follows_the_user:
            return False
        if not (scene.rule.questions or self._messages[point.asked]["content"].strip()):
            return False
        try:
            self.frame(scene, point).tokens_before(length, None)
        except UnfitError:
            return False
        return True
