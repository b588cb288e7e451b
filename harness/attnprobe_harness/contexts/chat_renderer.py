"""Builds the prompts that test a rule partway through one conversation, for one model's tokenizer.

A `PromptSpec` names the rule and the variant of the prompt: with a reminder, with the suite's fixes, or with plain
prose in place of the history. That last is a control, which separates the history's content from its length.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chats import Chat, ReplyPoint
from attnprobe_harness.contexts.conversations import LOGGED_MESSAGE
from attnprobe_harness.fixes.fix_set import missing_rules
from attnprobe_harness.hashing import seed_from
from attnprobe_harness.logs.conversation import Message, last_user_index
from attnprobe_harness.parsing.quoting import find_quote, without_policy
from attnprobe_harness.prompts.chat import ChatPrompter, escape_json, sanitize_message
from attnprobe_harness.prompts.filler_text import FillerStream, padding_for
from attnprobe_harness.prompts.layout import FILLER_AFTER, FILLER_BEFORE, QUESTION, RULE, Part, PromptLayout
from attnprobe_harness.prompts.placement import FillerPlacer, PromptSkeleton, UnfitError
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.prompt_spec import PromptSpec, arrange_messages, fill_in, make_canary
from attnprobe_harness.prompts.system_prompt import SystemPrompt
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.trials.case import Condition

# This takes a system prompt, a history and a way to measure a history's prompt, and returns the two to send.
CompactHistory = Callable[[str, list[Message], Callable[[list[Message]], int]], tuple[str, list[Message]]]
IN_PLACE_OF_A_RULE = (
    "Hello."  # The control without the rule sends this where a message was nothing but the rule.
)


class ChatRenderer:
    """Measures and builds the prompts of one conversation, and caches what they have in common.

    A `point` is where the conversation is cut for the model to reply. None means a question with no history.
    """

    def __init__(
        self,
        suite: Suite,
        tokenizer: Tokenizer,
        chat: Chat,
        repeat: int,
        compact: CompactHistory | None = None,
        logged: Chat | None = None,
    ) -> None:
        """The chat's messages may grow later. It is then a live one, and `logged` is the whole log that it follows."""
        self.tokenizer = tokenizer.with_tools(escape_json(tokenizer, chat.conversation.tools))
        self._suite = suite
        self._conversation = chat.conversation
        self._logged = logged or chat
        self._compact = compact
        self.repeat = repeat
        self.last_length = 0  # This is the length of the last prompt that it has built with a history.
        self._canary = make_canary(suite.seed, repeat)
        self._prompter = ChatPrompter(self.tokenizer)
        self._messages: list[Message] = []  # These are sanitized, as far as they have been needed.
        self._system_prompts: dict[object, SystemPrompt] = {}
        self._fixable_rules: dict[str, list[Rule]] = {}
        # A prompter reuses the tokens of its last text, so lengths are measured with one for each system prompt.
        self._length_prompters: dict[str, ChatPrompter] = {}
        self._lengths: dict[object, int] = {}
        self._prose_fits: dict[object, bool] = {}

    def prompt_spec(self, condition: Condition) -> PromptSpec:
        """Return the `PromptSpec` for the condition's rule, as changed by its arm (its variant of the experiment)."""
        rule = condition.rule.variant_for_repeat(self.repeat)
        return condition.arm.change_prompt(PromptSpec(self._suite, rule, self._canary, self.tokenizer))

    def prompts(
        self, prompt_spec: PromptSpec, point: ReplyPoint | None, questions: Sequence[str], length: int
    ) -> list[Prompt]:
        """Return a prompt for each question. If prose replaces the history, the longest has `length` tokens."""
        histories = [self._history(prompt_spec, point, question) for question in questions]
        if prompt_spec.history_as_prose:
            last_messages = [self._last_message(prompt_spec, point, history) for history in histories]
            return self._prose_placer.place(
                self._prose_skeleton(prompt_spec, point), length, None, last_messages
            )
        rule = self._rule_text(prompt_spec)
        sent = [self._as_sent(prompt_spec, point, history) for history in histories]
        if self._compact or not prompt_spec.has_replies:  # Each question may then have another history.
            prompts = [
                self._prompter.prompts(system, [history], any(questions), rule)[0] for system, history in sent
            ]
        else:
            system = self.system_prompt(prompt_spec, point)
            prompts = self._prompter.prompts(system, [history for _, history in sent], any(questions), rule)
        self.last_length = len(prompts[0])
        return prompts

    def length(self, prompt_spec: PromptSpec, point: ReplyPoint | None) -> int:
        """Return the length with the rule's longest question, or 0 if prose should replace the history but cannot."""
        system = self.system_prompt(prompt_spec, point)
        preamble = self.question_preamble(prompt_spec, point)
        users_rule = (
            (prompt_spec.rule.quote, prompt_spec.has_rule) if self._is_the_users(prompt_spec.rule) else None
        )
        fixed_ids = tuple(rule.id for rule in self.fixed_rules(prompt_spec, point))
        questions = prompt_spec.rule.questions
        key = (system.text, point, questions, preamble, users_rule, prompt_spec.has_replies, fixed_ids)
        if key not in self._lengths:
            prompter = self._length_prompter(system)
            histories = self._histories_of_rule(prompt_spec, point)
            self._lengths[key] = max(
                prompter.length(*self._as_sent(prompt_spec, point, history)) for history in histories
            )
        length = self._lengths[key]
        if not prompt_spec.history_as_prose:
            return length
        if key not in self._prose_fits:
            self._prose_fits[key] = self._can_replace_with_prose(prompt_spec, point, length)
        return length if self._prose_fits[key] else 0

    def system_prompt(self, prompt_spec: PromptSpec, point: ReplyPoint | None = None) -> SystemPrompt:
        """Return the system prompt as the model reads it: without the rule, or with the fixes, as specified."""
        rules = self.fixed_rules(prompt_spec, point)
        key = (prompt_spec.rule.id, prompt_spec.has_rule, prompt_spec.with_fixes, len(rules))
        if key not in self._system_prompts:
            system = self._base_system_prompt(prompt_spec)
            if not prompt_spec.has_rule:
                system = system.without(prompt_spec.rule)
            elif prompt_spec.with_fixes and self._suite.fixes:
                system = system.with_fixes(prompt_spec.fixes, prompt_spec.rule, rules)
            self._system_prompts[key] = system.filled_in(self._canary, self.tokenizer)
        return self._system_prompts[key]

    def fixable_rules(self, prompt_spec: PromptSpec) -> list[Rule]:
        """Return the rules that the suite's fixes can act on: those that this conversation holds."""
        rule_id = prompt_spec.rule.id
        if not self._suite.fixes:
            return []
        if rule_id not in self._fixable_rules:
            with_everything = replace(prompt_spec, has_rule=True, with_fixes=True)
            texts = (self._conversation.system, self._base_system_prompt(with_everything).text)
            self._fixable_rules[rule_id] = [
                rule
                for rule in self._rules_in_repeat_wording()
                if any(map(rule.matches_in, texts)) or self._is_the_users(rule)
            ]
        return self._fixable_rules[rule_id]

    def fixed_rules(self, prompt_spec: PromptSpec, point: ReplyPoint | None) -> list[Rule]:
        """Return the rules whose fixes act on this prompt. A user's rule has none before the user has stated it."""
        if not (prompt_spec.has_rule and prompt_spec.with_fixes):
            return []
        rules = self.fixable_rules(prompt_spec)
        return [rule for rule in rules if not point or point.turn >= self._quote_turn(rule)]

    def question_preamble(self, prompt_spec: PromptSpec, point: ReplyPoint | None) -> str:
        """Return the text before the user's message at this point, which repeats rules as reminders, or ""."""
        fixes = prompt_spec.fixes
        tokens = 0
        if fixes.depends_on_length:
            tokens = self.length(replace(prompt_spec, with_fixes=False, history_as_prose=False), point)
        draft = fixes.draft("", self.fixed_rules(prompt_spec, point), tokens, point.turn if point else 1)
        return prompt_spec.question_preamble(draft.before_question)

    def question_message(self, prompt_spec: PromptSpec, point: ReplyPoint | None, question: str) -> str:
        """Return the user's message that asks a question. With no history, it must also state a rule of the user's."""
        states_the_rule = point is None and prompt_spec.has_rule and self._is_the_users(prompt_spec.rule)
        return f"{prompt_spec.rule.wording}\n\n{question}" if states_the_rule else question

    def _quote_turn(self, rule: Rule) -> int:
        return self._logged.quote_turn(rule) or 0

    def _is_the_users(self, rule: Rule) -> bool:
        """Return whether the rule stands in a user's message, and not in the system prompt."""
        return self._quote_turn(rule) > 0

    def _rule_text(self, prompt_spec: PromptSpec) -> str | None:
        """Return the words to look for in a prompt whose system message may not hold the rule, or else None."""
        if not prompt_spec.has_rule or not (self._compact or self._is_the_users(prompt_spec.rule)):
            return None
        rule = (
            prompt_spec.rule
            if self._is_the_users(prompt_spec.rule)
            else prompt_spec.fixes.reworded(prompt_spec.rule)
        )
        return fill_in(rule.wording, self._canary, self.tokenizer)

    def _length_prompter(self, system: SystemPrompt) -> ChatPrompter:
        if system.text not in self._length_prompters:
            self._length_prompters[system.text] = ChatPrompter(self.tokenizer)
        return self._length_prompters[system.text]

    def _as_sent(
        self, prompt_spec: PromptSpec, point: ReplyPoint | None, history: list[Message]
    ) -> tuple[SystemPrompt, list[Message]]:
        """Return the system prompt and the history that the model reads."""
        # Compaction comes first, as in an application. Taking the replies out could also bring back what it dropped.
        system, kept = self._compacted(prompt_spec, point, history)
        if not prompt_spec.has_replies:
            kept = _without_replies(kept)
        index = last_user_index(kept)
        if index is not None and self.question_preamble(prompt_spec, point):
            reminded = {"role": "user", "content": self._last_message(prompt_spec, point, kept[: index + 1])}
            kept = [*kept[:index], reminded, *kept[index + 1 :]]
        if not (rules := self.fixed_rules(prompt_spec, point)):
            return system, kept
        return system, self._as_text(prompt_spec.fixes.draft("", rules).with_examples(kept, index or 0), kept)

    def _last_message(self, prompt_spec: PromptSpec, point: ReplyPoint | None, history: list[Message]) -> str:
        """Return the text of the history's last message, which is the user's, after any reminders."""
        preamble = fill_in(self.question_preamble(prompt_spec, point), self._canary, self.tokenizer)
        text: str = history[-1]["content"]
        return f"{preamble}\n\n{text}" if preamble else text

    def _compacted(
        self, prompt_spec: PromptSpec, point: ReplyPoint | None, history: list[Message]
    ) -> tuple[SystemPrompt, list[Message]]:
        """Return the history as the application would shorten it, and the system prompt after the fixes."""
        system = self.system_prompt(prompt_spec, point)
        if self._compact is None:
            return system, history
        rules = [rule.with_canary(self._canary) for rule in self.fixed_rules(prompt_spec, point)]
        given = system
        if rules:  # The application compacts before it applies the rules' fixes.
            given = self._base_system_prompt(prompt_spec).filled_in(self._canary, self.tokenizer)
        text, kept = self._compact(given.text, history, partial(self._length_prompter(given).length, given))
        dropped = missing_rules(rules, text, kept)
        if text != given.text or dropped:
            if rules:
                fixes = prompt_spec.fixes.with_canary(self._canary)
                text = fixes.draft(text, rules, dropped=dropped).system_message()
            system = SystemPrompt(self.tokenizer.escape_special_tokens(text), rule_range=None)
        return system, self._as_text(kept, history)

    def _as_text(self, messages: list[Message], sanitized: list[Message]) -> list[Message]:
        """Return the messages with no control token in those that a fix or a function of the user's has written."""
        known = set(map(id, sanitized))
        return [m if id(m) in known else sanitize_message(self.tokenizer, m) for m in messages]

    def _base_system_prompt(self, prompt_spec: PromptSpec) -> SystemPrompt:
        """Return the system prompt with the suite's `text` rules appended, before any rule is moved or removed."""
        rules = [prompt_spec.rule] if self._suite.rules_apart else self._rules_in_repeat_wording()
        text = prompt_spec.fixes.base_prompt(self._conversation.system)
        return SystemPrompt.of(text, prompt_spec.rule, rules)

    def _rules_in_repeat_wording(self) -> list[Rule]:
        return [rule.variant_for_repeat(self.repeat) for rule in self._suite.rules]

    def _history(self, prompt_spec: PromptSpec, point: ReplyPoint | None, question: str) -> list[Message]:
        """Return the messages up to the point. A question, if given, takes the place of the turn's user message."""
        user_index, stop = (point.user_index, point.stop) if point else (0, 0)
        unread = self._conversation.messages[len(self._messages) : stop]
        self._messages += (sanitize_message(self.tokenizer, message) for message in unread)
        messages = self._messages[:stop]
        if not prompt_spec.has_rule and self._is_the_users(prompt_spec.rule):
            messages = [_without_rule(message, prompt_spec.rule) for message in messages]
        asked = question and self.question_message(prompt_spec, point, question)
        text = fill_in(asked, self._canary, self.tokenizer) or messages[user_index]["content"]
        user_message = {"role": "user", "content": text}
        return [*messages[:user_index], user_message, *messages[user_index + 1 :]]

    def _histories_of_rule(self, prompt_spec: PromptSpec, point: ReplyPoint | None) -> list[list[Message]]:
        """Return the history with each of the rule's questions, or with the log's message if the rule has none."""
        questions = prompt_spec.rule.questions or [LOGGED_MESSAGE]
        return [self._history(prompt_spec, point, question) for question in questions]

    def _can_replace_with_prose(self, prompt_spec: PromptSpec, point: ReplyPoint | None, length: int) -> bool:
        """Return whether there is a history, a user's message after it, and room for prose in its place."""
        # A tool's result answers a call, so only a user's message can follow prose.
        if point is None or point.turn == 1 or not point.follows_the_user:
            return False
        if not (prompt_spec.rule.questions or self._messages[point.user_index]["content"].strip()):
            return False
        try:
            self._prose_skeleton(prompt_spec, point).filler_tokens_before(length, None)
        except UnfitError:
            return False
        return True

    def _prose_skeleton(self, prompt_spec: PromptSpec, point: ReplyPoint | None) -> PromptSkeleton:
        """Return the system prompt and one user's message, which has a gap for prose before its question.

        It holds no reply, since a model copies even a "Noted." and would then seem to fail from length alone.
        """
        before_rule, rule, after_rule = self.system_prompt(prompt_spec, point).split_at_rule()
        users_rule = [] if rule else [[Part(self._rule_text(prompt_spec) or "", RULE)]]
        messages = arrange_messages(
            self.tokenizer,
            role="user",
            system=[[Part(before_rule), Part(rule, RULE), Part(after_rule)] if rule else [Part(after_rule)]],
            context=[*users_rule, [Part("", FILLER_BEFORE)], [Part("", FILLER_AFTER)]],
            question=[[Part("", QUESTION)]],
            draft=prompt_spec.fixes.draft("", self.fixed_rules(prompt_spec, point)),
        )
        layout = PromptLayout(messages, moving_label=None, reported_label=RULE)
        histories = self._histories_of_rule(prompt_spec, point)
        last_messages = [self._last_message(prompt_spec, point, history) for history in histories]
        return PromptSkeleton.of(layout, self.tokenizer, last_messages)

    @cached_property
    def _prose_placer(self) -> FillerPlacer:
        seed = seed_from("filler", self._suite.seed, self.repeat)
        stream = FillerStream(self._suite.filler.open(), seed, self.tokenizer)
        return FillerPlacer(stream, padding_for(self.tokenizer), seed)


def _without_replies(history: list[Message]) -> list[Message]:
    """Return the history without the replies, calls and results that come before its last turn.

    What is left of those turns joins the last user's message, since many templates want the roles to alternate.
    """
    user_indices = [index for index, message in enumerate(history) if message["role"] == "user"]
    if not user_indices:  # A compaction function of the user's may keep none.
        return history
    first, stop = user_indices[0], user_indices[-1] + 1
    opening = [message for message in history[:first] if message["role"] == "system"]
    texts = (message["content"] for message in history[first:stop] if message["role"] in ("user", "system"))
    return [*opening, {"role": "user", "content": "\n\n".join(texts)}, *history[stop:]]


def _without_rule(message: Message, rule: Rule) -> Message:
    """Return a message with every copy of the rule taken out, if it is the user's."""
    if message["role"] != "user" or not (matches := find_quote(rule.wording, message["content"])):
        return message
    text = message["content"]
    for match in reversed(matches):
        text = without_policy(text, *match.span())
    return {**message, "content": text.strip() or IN_PLACE_OF_A_RULE}
