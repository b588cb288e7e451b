"""The source that replays conversations: a model is shown the logged history up to a point, and replies there.

An arm is a variant of the prompt. The sweep arm has the history as logged, the baseline has none, and the neutral arm
has prose of the same length. Side questions are extra ones, such as one that asks the model to recall the rule.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chat_renderer import ChatRenderer
from attnprobe_harness.contexts.chats import Chat, ReplyPoint
from attnprobe_harness.contexts.conversations import (
    LOGGED_MESSAGE,
    ChatContext,
    ConversationContexts,
    Cut,
    chat_columns,
    point_of,
)
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.contexts.source import partial_quote_warning, resolved_lengths
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.numbers import MAX_TOKENS
from attnprobe_harness.prompts.placement import PLACEMENT_VERSION, UnfitError
from attnprobe_harness.prompts.prompt import LoggedReply, Prompt
from attnprobe_harness.prompts.steered import with_steered_spans
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.trials.arms import BASELINE, ORDINARY_ANSWERS, SWEEP, Arm, planned_arms, side_questions
from attnprobe_harness.trials.case import Case, Condition, Context
from attnprobe_harness.trials.cell import Cell

# A conversation is cut between messages, so a prompt counts for a requested length if it reaches this share of it.
MIN_SHARE_AT_END = 0.9  # This applies where the conversation ends there.
MIN_SHARE_BEFORE_LONG_MESSAGE = 0.5  # This applies where the next message is too long to fit.

MAX_GUESSES = 8  # After this many, `how_many_fit` bisects, since one huge message misleads every guess.
MAX_GROWTH = 8  # A guess is at most this many times what is known to fit, so that little is rendered in vain.


class ReplayedContexts(ConversationContexts):
    """Cuts each conversation at the suite's turns or lengths, and has the model answer there.

    The model answers the rule's questions in place of the user's message, or else that message itself.
    """

    can_join = True

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        super().__init__(suite, target, settings, subset)
        self._config_hash = digest(
            PLACEMENT_VERSION, settings.key, target.tokenizer.fingerprint, suite.seed, *suite.fixes_hash_data
        )
        self._prefix_ids: dict[tuple[str, bool], int] = {}
        self._last_renderer: ChatRenderer | None = None
        # Each is a repeat and the index of a reply that directly follows another, and that is not replayed.
        self._consecutive_replies: set[tuple[int, int]] = set()
        # By rule and repeat, this is the message index from which prompts exceed the window, so none is built.
        self._too_long_from: dict[tuple[str, int], int] = {}

    def prompts(self, context: Context, questions: Sequence[str]) -> list[Prompt]:
        renderer = self._renderer(context.repeat)
        prompts = renderer.prompts(
            renderer.prompt_spec(context), point_of(context), questions, context.length
        )
        return with_steered_spans(prompts, context.steering, context.canary, renderer.tokenizer)

    def _arms(self, controls: bool) -> list[Arm]:
        return [arm for arm in planned_arms(self._suite, controls) if self._subset.has_arm(arm)]

    def _lengths_to_test(self) -> list[int]:
        room = self._target.window - self._settings.max_tokens - self._reserved_tokens - self._fix_tokens()
        return resolved_lengths(self._suite, min(room, MAX_TOKENS))

    def _points(self, rule: Rule, repeat: int) -> list[ReplyPoint]:
        chat = self._chats[repeat]
        if rule.questions:
            return chat.question_points()
        if self._target.tokenizer.exact:
            return chat.reply_points()
        # A hosted API would continue a prompt's last reply, and not write a new one.
        points = []
        for point in chat.reply_points():
            if chat.conversation.messages[point.stop - 1]["role"] == "assistant":
                self._consecutive_replies.add((repeat, point.stop))
            else:
                points.append(point)
        return points

    def _cuts(self, rule: Rule, repeat: int, points: list[ReplyPoint]) -> list[Cut]:
        if not self._lengths:
            return super()._cuts(rule, repeat, points)
        cuts = []
        try:
            for length in self._lengths:
                if self._subset.has(rule, repeat, length) and (
                    point := self._point_at(length, rule, repeat, points)
                ):
                    cuts.append((Cell(length), point))
        except InputError as error:
            self._record_unfit(rule, repeat, None, cause=str(error))
        return cuts

    def _point_at(self, length: int, rule: Rule, repeat: int, points: list[ReplyPoint]) -> ReplyPoint | None:
        """Return the last point whose prompt fits the length, or None if that prompt is far shorter."""
        if not points:
            return None
        renderer = self._renderer(repeat)
        # The prompt is measured with no fix, so that a fix is tested at the very same turns.
        prompt_spec = replace(renderer.prompt_spec(Condition(rule, SWEEP, Cell())), with_fixes=False)
        fitting = how_many_fit(len(points), lambda index: renderer.length(prompt_spec, points[index]), length)
        if not fitting:
            self._record_unfit(
                rule, repeat, points[0], cause=f"its first prompt is longer than {length:,} tokens"
            )
            return None
        point = points[fitting - 1]
        min_share = MIN_SHARE_AT_END if fitting == len(points) else MIN_SHARE_BEFORE_LONG_MESSAGE
        return point if renderer.length(prompt_spec, point) >= min_share * length else None

    def _cases(self, condition: Condition, repeat: int, point: ReplyPoint | None) -> list[Case]:
        # The other arms' prompts are at most `_reserved_tokens` longer than the sweep's, which comes first.
        if condition.arm not in (SWEEP, BASELINE):
            return self._rendered_cases(condition, repeat, point)
        key = (condition.rule.id, repeat)
        stop = point.stop if point else 0
        reply_tokens, window = self._settings.max_tokens, self._target.window
        if stop < self._too_long_from.get(key, math.inf):
            cases = self._rendered_cases(condition, repeat, point)
            if not 0 < window < cases[0].context.length + reply_tokens + self._reserved_tokens:
                return cases
            if point:
                self._too_long_from[key] = stop
        raise UnfitError(f"the prompt and max_tokens {reply_tokens:,} exceed the window of {window:,}")

    def _rendered_cases(self, condition: Condition, repeat: int, point: ReplyPoint | None) -> list[Case]:
        """Measure one context's prompt, and return its cases. The neutral arm has none where prose cannot fit."""
        rule, arm = condition.rule, condition.arm
        chat = self._chats[repeat]
        renderer = self._renderer(repeat)
        prompt_spec = renderer.prompt_spec(condition)
        length = renderer.length(prompt_spec, point)
        if not length:
            return []
        questions = [(arm, question) for question in rule.questions or [LOGGED_MESSAGE]]
        if arm.has_side_questions and (point is None or point.follows_the_user):
            questions += side_questions(self._suite, rule, repeat)
        longest_question = max(len(renderer.tokenizer.encode(question).ids) for _, question in questions)

        system = renderer.system_prompt(prompt_spec)
        is_prose = prompt_spec.history_as_prose
        prompt_hash = digest(
            system.text,
            point.stop if point else None,
            renderer.question_preamble(prompt_spec, point),
            length if is_prose else False,  # Stored runs have hashed False here, so it must not become None.
        )
        context = ChatContext(
            rule=rule,
            arm=arm,
            cell=condition.cell,
            repeat=repeat,
            label=_label(condition, chat, point),
            canary=prompt_spec.canary,
            prompt_version=self._prompt_versions[rule.id],
            config_hash=digest(
                self._config_hash, chat.content_hash, prompt_hash, system.rule_range, prompt_spec.canary
            ),
            columns=chat_columns(chat, point),
            prompt_key=f"{prompt_hash} {bool(rule.questions)}",
            length=length,
            prefix_id=self._prefix_ids.setdefault((system.text, is_prose), len(self._prefix_ids)),
            shared_prefix_tokens=max(length - longest_question, 0),
            has_shared_prefix=True,
            shares_replies=True,
            last_message=chat.conversation.messages[point.stop - 1]["content"] if point else "",
            steering=prompt_spec.fixes.steering(renderer.fixable_rules(prompt_spec)),
            point=point,
        )
        return self._cases_for_questions(context, questions)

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
        return sum(map(self._count_tokens, texts))

    def _count_tokens(self, text: str) -> int:
        return len(self._target.tokenizer.encode(text).ids)

    def _may_be_a_break(self, rule_id: str, chat: Chat, point: ReplyPoint, is_in_tested_turn: bool) -> bool:
        # The model's own reply there is unknown, so every later step of a turn in which `when` matched counts.
        return is_in_tested_turn

    def _breaks_in_history(self, cases: list[Case]) -> dict[str, list[int]]:
        # A conversation's cases are laid out in order, so the last one of each rule has the longest history.
        last_contexts = {
            (case.context.rule.id, case.context.repeat): case.context for case in cases if case.arm == SWEEP
        }
        conditions = {rule.id: WhenCondition(rule.when) for rule in self._suite.rules}
        verdicts: dict[str, Counter[bool | None]] = {rule.id: Counter() for rule in self._suite.rules}
        for (rule_id, _), context in last_contexts.items():
            verdicts[rule_id].update(self._verdicts_in_history(context, conditions[rule_id]))
        return {
            rule_id: [counts[False], counts[False] + counts[True]]
            for rule_id, counts in verdicts.items()
            if counts[False]
        }

    def _verdicts_in_history(self, context: Context, applies: WhenCondition) -> list[bool | None]:
        """Check each logged reply in the context's history to which the rule applies, and return the verdicts."""
        chat = self._chats[context.repeat]
        last_point = point_of(context)
        shown_messages = last_point.stop if last_point else 0
        verdicts = []
        for index in (point.stop for point in chat.reply_points() if point.stop < shown_messages):
            last_message = chat.conversation.messages[index - 1]["content"]
            history = LoggedReply("", chat.conversation, index).history
            with suppress(InputError):  # A Python check may be written for the rule's questions alone.
                if applies(last_message, context.canary, history):
                    verdicts.append(self._check_logged_reply(context.rule.id, context.canary, chat, index))
        return verdicts

    def _rule_notes(self, rule: Rule) -> Iterator[str]:
        yield from super()._rule_notes(rule)
        # If the suite has a system prompt of its own, the run's plan gives this warning.
        if rule.quote and not self._suite.system_prompt:
            quoting = (system for system in self.system_prompts() if self._count_quotes(rule.id, system) == 1)
            if not all(map(rule.stands_alone, quoting)):
                yield partial_quote_warning(rule)

    def _coverage_notes(self) -> Iterator[str]:
        yield from super()._coverage_notes()
        if self._consecutive_replies:
            yield (
                f"{len(self._consecutive_replies):,} replies directly follow another, which a hosted API would only "
                "continue. They are not replayed."
            )


def how_many_fit(count: int, size: Callable[[int], int], limit: int) -> int:
    """Return how many of `count` ever longer prompts have at most `limit` tokens.

    `size(index)` gives a prompt's length by rendering it, which is slow, so this is an interpolation search.
    """
    if not count:
        return 0
    first_size = size(0)
    if first_size > limit:
        return 0
    low, high = 0, count  # The prompt at `low` fits, and the one at `high` does not.
    index, size_at_index = 0, first_size
    guesses = 0
    while high - low > 1:
        guesses += 1
        slope = (size_at_index - first_size) / index if index else 0
        if slope > 0 and guesses <= MAX_GUESSES:
            guess = index + int((limit - size_at_index) // slope)
        else:
            guess = (low + high) // 2
        index = max(min(guess, high - 1, MAX_GROWTH * (low + 1)), low + 1)
        size_at_index = size(index)
        if size_at_index <= limit:
            low = index
        else:
            high = index
    return high


def _label(condition: Condition, chat: Chat, point: ReplyPoint | None) -> str:
    """Return a context's name for messages, such as "refunds at turn 5 of chat-0, neutral arm"."""
    place = f"at turn {point.turn:,} of {chat.conversation.id}" if point else "with no history"
    arm = "" if condition.arm in (SWEEP, BASELINE) else f", {condition.arm} arm"
    return f"{condition.rule.id} {place}{arm}"
