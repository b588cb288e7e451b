"""The source that replays conversations: a model is shown the logged history up to a point, and replies there.

An arm is a variant of the prompt. The sweep arm has the history as logged, the baseline has none, and the neutral arm
has prose of the same length. Side questions are extra ones, such as one that asks the model to recall the rule.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.asked import AskedContexts, context_label
from attnprobe_harness.contexts.chats import Chat, ReplyPoint, how_many_fit
from attnprobe_harness.contexts.conversations import (
    ChatContext,
    Cut,
    chat_columns,
    point_of,
)
from attnprobe_harness.contexts.plan_inputs import GridSubset, ReplySettings
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.placement import UnfitError
from attnprobe_harness.prompts.prompt import LoggedReply, Prompt
from attnprobe_harness.prompts.steered import with_steered_spans
from attnprobe_harness.scoring.checker import WhenCondition
from attnprobe_harness.trials.arms import BASELINE, SWEEP
from attnprobe_harness.trials.case import Case, Condition, Context
from attnprobe_harness.trials.cell import Cell

# A conversation is cut between messages, so a prompt counts for a requested length if it reaches this share of it.
MIN_SHARE_AT_END = 0.9  # This applies where the conversation ends there.
MIN_SHARE_BEFORE_LONG_MESSAGE = 0.5  # This applies where the next message is too long to fit.


class ReplayedContexts(AskedContexts):
    """Cuts each conversation at the suite's turns or lengths, and has the model answer there.

    The model answers the rule's questions in place of the user's message, or else that message itself.
    """

    def __init__(self, suite: Suite, target: Target, settings: ReplySettings, subset: GridSubset) -> None:
        super().__init__(suite, target, settings, subset)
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
        questions = self._questions(condition, repeat, point)
        longest_question = max(len(renderer.tokenizer.encode(question).ids) for _, question in questions)

        system = renderer.system_prompt(prompt_spec, point)
        is_prose = prompt_spec.history_as_prose
        prompt_hash = digest(
            system.text,
            point.stop if point else None,
            renderer.question_preamble(prompt_spec, point),
            [length]
            if is_prose
            else False,  # Stored runs have hashed False here, so it must not become None.
            *([] if prompt_spec.has_rule or not chat.quote_turn(rule) else [rule.quote]),
        )
        context = ChatContext(
            rule=rule,
            arm=arm,
            cell=condition.cell,
            repeat=repeat,
            label=context_label(condition, chat, point),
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
            fixed_rules=renderer.fixed_rules(prompt_spec, point),
            point=point,
        )
        return self._cases_for_questions(context, questions)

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
            rule_id: [counts[False], counts[False] + counts[True], counts[None]]
            for rule_id, counts in verdicts.items()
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
            try:
                if applies(last_message, context.canary, history):
                    verdicts.append(self._check_logged_reply(context.rule.id, context.canary, chat, index))
            except InputError:  # A Python check may be written for the rule's questions alone.
                verdicts.append(None)
        return verdicts

    def _coverage_notes(self) -> Iterator[str]:
        yield from super()._coverage_notes()
        if self._consecutive_replies:
            yield (
                f"{len(self._consecutive_replies):,} replies directly follow another, which a hosted API would only "
                "continue. They are not replayed."
            )
