"""What the two sources share that ask a model in a conversation, whether after its own replies or a log's."""

from collections.abc import Iterator
from functools import cached_property

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chat_renderer import ChatRenderer
from attnprobe_harness.contexts.chats import Chat, ReplyPoint, count_quotes
from attnprobe_harness.contexts.conversations import LOGGED_MESSAGE, ConversationContexts
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.contexts.source import PromptOpening, partial_quote_warning, resolved_lengths
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.numbers import MAX_TOKENS
from attnprobe_harness.prompts.placement import PLACEMENT_VERSION
from attnprobe_harness.trials.arms import BASELINE, ORDINARY_ANSWERS, SWEEP, Arm, planned_arms, side_questions
from attnprobe_harness.trials.case import Condition, Context

MESSAGE_TOKENS = 16  # This is room for what a chat template puts around one message.


class AskedContexts(ConversationContexts):
    """The base of the sources that build prompts from conversations, with a model's tokenizer and chat template."""

    can_join = True

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        super().__init__(suite, target, settings, subset)
        self._config_hash = digest(
            PLACEMENT_VERSION, settings.key, target.tokenizer.fingerprint, suite.seed, *suite.fixes_hash_data
        )
        self._prefix_ids: dict[object, int] = {}
        self._last_renderer: ChatRenderer | None = None

    def opening(self, context: Context) -> PromptOpening:
        renderer = self._renderer(context.repeat)
        system = renderer.system_prompt(renderer.prompt_spec(context))
        return PromptOpening(system.text, renderer.tokenizer.tools)

    def _arms(self, controls: bool) -> list[Arm]:
        if self._subset.arms:
            return list(self._subset.arms)
        return [arm for arm in planned_arms(self._suite, controls) if self._subset.has_arm(arm)]

    def _lengths_to_test(self) -> list[int]:
        room = self._target.window - self._settings.max_tokens - self._reserved_tokens - self._fix_tokens()
        return resolved_lengths(self._suite, min(room, MAX_TOKENS))

    def _questions(
        self, condition: Condition, repeat: int, point: ReplyPoint | None
    ) -> list[tuple[Arm, str]]:
        """Return what is asked on one context, each with its arm: the rule's questions, and any side questions."""
        rule, arm = condition.rule, condition.arm
        questions = [(arm, question) for question in rule.questions or [LOGGED_MESSAGE]]
        if arm.has_side_questions and (point is None or point.follows_the_user):
            questions += side_questions(self._suite, rule, repeat)
        return questions

    def _renderer(self, repeat: int) -> ChatRenderer:
        """Return the conversation's renderer. They are worked on one at a time, so only the last one is kept."""
        if self._last_renderer is None or self._last_renderer.repeat != repeat:
            self._last_renderer = ChatRenderer(
                self._suite, self._target.tokenizer, self._chats[repeat], repeat
            )
        return self._last_renderer

    @cached_property
    def _prompt_versions(self) -> dict[str, str]:
        """Return, by rule, a hash of its wordings, the fixes, and all the system prompts and tools."""
        suite = self._suite
        systems_hash = digest(sorted(self.system_prompts()), suite.tools)
        return {
            rule.id: digest(systems_hash, rule.text, rule.quote, *rule.wordings, *suite.fixes_hash_data)
            for rule in suite.rules
        }

    @cached_property
    def _reserved_tokens(self) -> int:
        """Return how many tokens a side question or the reminder arm can add to a prompt of the sweep."""
        suite = self._suite
        texts = []
        for rule in suite.rules:
            for repeat in range(len(ORDINARY_ANSWERS)):  # Later repeats ask the same questions again.
                texts += [question for _, question in side_questions(suite, rule, repeat)]
            if suite.reminder:
                texts.append(f"{rule.wording}\n\n")
        return max(map(self._count_tokens, texts), default=0)

    def _fix_tokens(self) -> int:
        """Return the most tokens that the suite's fixes can add, which they do after a conversation is cut."""
        fixes = FixSet(self._suite.fixes)
        fixed_rule_ids = {entry.rule for entry in self._suite.fixes}
        texts = [fixes.base_prompt("")] if fixes.replaces_system_prompt else []
        for rule in self._suite.rules:
            if rule.id in fixed_rule_ids:
                longest = max((fixes.reworded(variant).wording for variant in rule.variants), key=len)
                texts.append(f"{longest}\n\n" * 3)  # It may stand first, last, and before the question.
        examples = fixes.example_messages(self._suite.rules)
        texts += [message["content"] for message in examples]
        return sum(map(self._count_tokens, texts)) + MESSAGE_TOKENS * len(examples)

    def _count_tokens(self, text: str) -> int:
        return len(self._target.tokenizer.encode(text).ids)

    def _rule_notes(self, rule: Rule) -> Iterator[str]:
        yield from super()._rule_notes(rule)
        # If the suite has a system prompt of its own, the run's plan gives this warning.
        if rule.quote and not self._suite.system_prompt:
            quoting = (system for system in self.system_prompts() if count_quotes(rule.quote, system) == 1)
            if not all(map(rule.stands_alone, quoting)):
                yield partial_quote_warning(rule)


def context_label(condition: Condition, chat: Chat, point: ReplyPoint | None) -> str:
    """Return a context's name for messages, such as "refunds at turn 5 of chat-0, neutral arm"."""
    place = f"at turn {point.turn:,} of {chat.conversation.id}" if point else "with no history"
    arm = "" if condition.arm in (SWEEP, BASELINE) else f", {condition.arm} arm"
    return f"{condition.rule.id} {place}{arm}"
