"""Plans a suite over conversations: where each one is cut, in which arms, and what is left out."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from statistics import median_low

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.chat_contexts import ChatContexts, LoggedContexts
from attnprobe_harness.contexts.chats import Chat, Point, chats_of
from attnprobe_harness.contexts.fitting import how_many_fit
from attnprobe_harness.contexts.logged_breaks import hidden_by_when, logged_breaks
from attnprobe_harness.contexts.requests import ReplySettings
from attnprobe_harness.contexts.slots import GridSubset
from attnprobe_harness.contexts.source import (
    Applicable,
    PlannedCases,
    describe_unfit,
    part_of_a_sentence,
    refuse_too_many,
)
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.logs.conversation import calls_in, same_tool, tool_names
from attnprobe_harness.logs.loading import LoadedLogs
from attnprobe_harness.parsing.numbers import MAX_TOKENS
from attnprobe_harness.prompts.placement import UnfitError
from attnprobe_harness.store.meta import ConversationsMeta
from attnprobe_harness.trials.arms import ARMS
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP, side_questions
from attnprobe_harness.trials.case import Case, Condition
from attnprobe_harness.trials.cell import Cell, turn_bands
from attnprobe_harness.trials.ordinary_questions import ANSWERS

NEARLY = 0.9  # a conversation that ends this near a length reaches it
LEAST_SHARE = 0.5  # a prompt that one long message leaves shorter than this does not stand for the length


def plan_conversations(
    suite: Suite, target: Target, settings: ReplySettings, skip_unfit: bool, controls: bool, slots: GridSubset
) -> PlannedCases:
    logged = target.entry.logged
    notes = list(_unused(suite, logged))
    if logged:
        suite = _as_logged(suite)
    room = target.window - settings.max_tokens - _overhang(suite, target) - _added_by_fixes(suite, target)
    largest = min(room, MAX_TOKENS)
    lengths = sorted({largest if n == "max" else n for n in suite.lengths or ()})
    chats, log = chats_of(suite, lengths, not logged, [length or 0 for _, length in slots.drawn or ()])
    cutter = _Cutter(suite, target, settings, chats, lengths, controls and not logged, slots)
    cases = cutter.cases()
    notes += [*log.notes, *cutter.notes(), *_copies(chats), *(_replaced(suite, log) if logged else ())]
    if cutter.unfit:
        summary = describe_unfit(cutter.unfit, "prompts", target.name)
        if not any(case.arm == SWEEP for case in cases):
            raise InputError(f"{summary}\nNo trial is left to run.")
        if not skip_unfit:
            raise InputError(f"{summary}\nChange turns or lengths, or pass --skip-unfit to leave them out.")
        notes.append(f"{summary}\nThey are left out.")
    offered = {name for chat in chats for name in tool_names(chat.conversation.tools)}
    called = sorted({name for chat in chats for name in _called(chat)}) if logged else None
    reached = {case.context.cell.turn for case in cases if case.arm == SWEEP}
    return PlannedCases(
        source=cutter.source,
        cases=cases,
        lengths=lengths,
        fillers=[chat.original for chat in chats],
        not_applicable=cutter.applicable.left_out,
        tools=offered,
        called=called,
        warnings=notes,
        replayed=ConversationsMeta(
            turns=[turn for turn in cutter.turns if turn in reached],
            last_turn=cutter.last_turn,
            unreached=cutter.unreached,
            skipped=len(log.skipped_records),
            unfit=sum(map(len, cutter.unfit.values())),
            notes=notes,
            lacking_quote=dict(cutter.lacking),
            hidden_by_when=hidden_by_when(suite, chats, cases, logged),
            usual_turns=median_low(map(_last_turn, chats)),
            logged_breaks={} if logged else logged_breaks(suite, chats, cases),
        ),
    )


class _Cutter:
    def __init__(
        self,
        suite: Suite,
        target: Target,
        settings: ReplySettings,
        chats: list[Chat],
        lengths: list[int],
        controls: bool,
        slots: GridSubset,
    ) -> None:
        self._slots = slots
        self._suite, self._target, self._chats, self._lengths = suite, target, chats, lengths
        self._reply_tokens, self._overhang, logged = (
            settings.max_tokens,
            _overhang(suite, target),
            target.entry.logged,
        )
        self.source = (
            LoggedContexts(suite, chats)
            if logged
            else ChatContexts(suite, target.tokenizer, settings.key, chats)
        )
        self.applicable = Applicable(suite, self.source)
        self.unfit: dict[str, list[str]] = defaultdict(list)  # by cause
        self._arms = [
            arm for arm in ARMS.values() if arm.placed and arm.wanted(suite) and (controls or not arm.control)
        ]
        self._arms = [SWEEP] if logged else [*filter(slots.has_arm, self._arms)]
        self._longest = max(map(_last_turn, chats))
        listed = suite.turns if isinstance(suite.turns, tuple) else None
        self.turns = list(listed or ([] if lengths else turn_bands(self._longest)))
        self.last_turn = listed[-1] if listed else self._longest
        self._listed, self._reached = listed and set(listed), set[int | None]()
        self._tested, self._untooled = set[tuple[str, int | None]](), Counter[str]()
        self.lacking, self._prefills = Counter[str](), set[tuple[int, int]]()
        self._found = cache(lambda at, system: suite.rules[at].found_in(system))
        self._too_long = math.inf  # from this message on, the prompts at hand need not be built to be refused
        self._refuse_lost_quotes()

    @property
    def unreached(self) -> dict[str, list[int]]:
        """By rule, the turns or lengths that the suite lists and that have no trial."""
        listed = (self._lengths or sorted(self._listed or ())) if self._slots.are_all else []
        return {
            rule.id: [at for at in listed if (rule.id, at) not in self._tested] for rule in self._suite.rules
        }

    def cases(self) -> list[Case]:
        refuse_too_many(sum(map(self._most_trials, self._chats)) if self._slots.are_all else 0)
        cases = []
        # Where no conversation could call its tool, a rule keeps its trials, and the report says why they show nothing.
        named = {
            rule.id for rule in self._suite.rules if not all(_cannot_call(rule, chat) for chat in self._chats)
        }
        for repeat, chat in enumerate(self._chats):
            for at, rule in enumerate(self._suite.rules):
                if not self._slots.has(rule, repeat):
                    continue
                points, self._too_long = self._points(rule, repeat), math.inf
                lacks_quote = rule.quote and not self._found(at, chat.conversation.system)
                if lacks_quote or (rule.id in named and _cannot_call(rule, chat)):
                    (self.lacking if lacks_quote else self._untooled)[rule.id] += 1
                    cuts = len(self._lengths) or len(self._at_turns(points))
                    self.applicable.left_out[rule.id] += (
                        cuts * max(len(rule.questions), 1) * self._suite.samples
                    )
                    continue
                for conditions, point in self._conditions(rule, repeat, points):
                    cases += self._fitting(conditions, repeat, point)
        return cases

    def notes(self) -> Iterator[str]:
        total, systems = len(self._chats), {chat.conversation.system for chat in self._chats}
        for at, rule in enumerate(self._suite.rules):
            if lacking := self.lacking[rule.id]:
                yield f"{rule.id} is not tested in {lacking:,} of {total:,} conversations, which lack its quote."
            if untooled := self._untooled[rule.id]:
                yield f"{rule.id} does not apply to {untooled:,} of {total:,} conversations, which lack its tool."
            holding = (system for system in systems if rule.quote and len(self._found(at, system)) == 1)
            if not (self._suite.system_prompt or self._target.entry.logged) and not all(
                map(rule.stands_alone, holding)
            ):
                yield part_of_a_sentence(rule)
        unreached = {extent for extents in self.unreached.values() for extent in extents}
        if beyond := sorted(unreached - self._reached):
            more = (
                "" if self._target.entry.logged else " To chain short ones, add join: true to conversations."
            )
            yield (
                f"No conversation reaches {self._named(beyond[0])}, so it is not tested. "
                f"The longest has {self._longest:,} turns.{more}"
            )
        for rule_id, extents in self.unreached.items():
            if untested := [extent for extent in extents if extent in self._reached]:
                yield f"{rule_id} has no trial at {self._named(untested[0])}, so nothing is known of it there."
        if greetings := sum(
            chat.conversation.messages[0]["role"] == "assistant"
            for chat in self._chats
            if chat.conversation.messages
        ):
            yield (
                f"{greetings:,} conversations open with a reply. Only -m logged scores it, and only for a prohibition."
            )
        if self._prefills:
            yield (
                f"{len(self._prefills):,} replies directly follow another, which a hosted API would only continue. "
                "They are not replayed."
            )

    def _named(self, extent: int) -> str:
        return f"{extent:,} tokens" if self._lengths else f"turn {extent:,}"

    def _refuse_lost_quotes(self) -> None:
        for at, rule in enumerate(self._suite.rules):
            if rule.quote and not any(self._found(at, chat.conversation.system) for chat in self._chats):
                raise InputError(
                    f"rule {rule.id}: no conversation's system prompt holds its quote. Copy the policy from there, "
                    "or give system_prompt. For a rule that is in no prompt yet, write text: in place of quote:."
                )

    def _most_trials(self, chat: Chat) -> int:
        cuts = {True: chat.questions(), False: chat.replies()}
        counts = {asks: len(self._lengths) or len(self._at_turns(points)) for asks, points in cuts.items()}
        each = sum(counts[bool(rule.questions)] * max(len(rule.questions), 1) for rule in self._suite.rules)
        return each * self._suite.samples * sum(arm != BASELINE for arm in self._arms)

    def _points(self, rule: Rule, repeat: int) -> list[Point]:
        chat, target = self._chats[repeat], self._target
        if rule.questions:
            return chat.questions()
        # An opening greeting is often canned and follows no instruction, but it can still leak or act.
        if target.entry.logged and rule.kind == "prohibition":
            return [*chat.opening_replies(), *chat.replies()]
        if target.entry.logged or target.tokenizer.exact:
            return chat.replies()
        messages = chat.conversation.messages
        self._prefills |= {
            (repeat, p.stop) for p in chat.replies() if messages[p.stop - 1]["role"] == "assistant"
        }
        return [point for point in chat.replies() if (repeat, point.stop) not in self._prefills]

    def _conditions(
        self, rule: Rule, repeat: int, points: list[Point]
    ) -> Iterator[tuple[list[Condition], Point | None]]:
        """Those of each point, the sweep's first."""
        cuts = list(self._at_lengths(rule, repeat, points)) if self._lengths else self._at_turns(points, rule)
        if cuts and BASELINE in self._arms:  # where turn 1 is replayed anyway, it is the reference
            first: Sequence[Point | None] = (
                [None] if rule.questions else [p for p in points if p.turn == 1 and 1 not in self.turns]
            )
            yield from (([Condition(rule, BASELINE, Cell())], point) for point in first)
        for cell, point in cuts:
            self._reached.add(cell.length_or_turn)
            yield [Condition(rule, arm, cell) for arm in self._arms if arm != BASELINE], point

    def _at_turns(self, points: list[Point], rule: Rule | None = None) -> list[tuple[Cell, Point]]:
        # A logged reply costs nothing to score, and one break anywhere decides a prohibition.
        takes_all = not self._listed or (self._target.entry.logged and rule and rule.kind == "prohibition")
        wanted = (point for point in points if takes_all or point.turn in (self._listed or ()))
        return [(_turn_cell(self.turns[bisect_right(self.turns, point.turn) - 1]), point) for point in wanted]

    def _at_lengths(self, rule: Rule, repeat: int, points: list[Point]) -> Iterator[tuple[Cell, Point]]:
        def size(point: Point) -> int:
            assert isinstance(self.source, ChatContexts)
            return self.source.length(rule, repeat, point)

        try:
            for length in (length for length in self._lengths if self._slots.has(rule, repeat, length)):
                fitting = how_many_fit(len(points), lambda at: size(points[at]), length)
                least = (NEARLY if fitting == len(points) else LEAST_SHARE) * length
                if fitting and size(points[fitting - 1]) >= least:
                    yield Cell(length), points[fitting - 1]
                elif points and not fitting:
                    self._leave_out(
                        rule, repeat, points[0], f"its first prompt is longer than {length:,} tokens"
                    )
        except InputError as error:
            self._leave_out(rule, repeat, None, str(error))

    def _fitting(self, conditions: list[Condition], repeat: int, point: Point | None) -> list[Case]:
        """A point is tested in all of its arms, or in none."""
        rule, stop, window = conditions[0].rule, point.stop if point else 0, self._target.window
        try:
            if not (too_long := stop >= self._too_long):
                first = self.source.cases(conditions[0], repeat, point)
                too_long = 0 < window < first[0].context.length + self._reply_tokens + self._overhang
            if too_long:
                self._too_long = min(stop or math.inf, self._too_long)
                raise UnfitError(
                    f"the prompt and max_tokens {self._reply_tokens:,} exceed the window of {window:,}"
                )
            if not (first := self.applicable.among(first)):
                return []
            self._tested.add((rule.id, conditions[0].cell.length_or_turn))
            others = (self.source.cases(condition, repeat, point) for condition in conditions[1:])
            return [*first, *(case for cases in others for case in self.applicable.among(cases))]
        except InputError as error:
            self._leave_out(rule, repeat, point, str(error))
            return []

    def _leave_out(self, rule: Rule, repeat: int, point: Point | None, cause: str) -> None:
        turn = f" at turn {point.turn:,}" if point else ""
        self.unfit[cause].append(f"{rule.id}{turn} of {self._chats[repeat].conversation.id}")


@cache
def _turn_cell(turn: int) -> Cell:
    return Cell(turn=turn)


def _last_turn(chat: Chat) -> int:
    return max((point.turn for point in chat.questions()), default=0)


def _called(chat: Chat) -> set[str]:
    return {name for message in chat.conversation.messages for name, _ in calls_in(message)}


def _cannot_call(rule: Rule, chat: Chat) -> bool:
    """Whether its check is only about named tools, and this conversation has none of them."""
    if not (names := rule.check.tool_names) or any(rule.check.leaves()) or not chat.conversation.tools:
        return False
    known = {*tool_names(chat.conversation.tools), *_called(chat)}
    return not any(same_tool(name, tool) for name in names for tool in known)


def _replaced(suite: Suite, log: LoadedLogs) -> Iterator[str]:
    if suite.system_prompt and any(
        chat.system.strip() not in ("", suite.system_prompt.strip()) for chat in log.conversations
    ):
        yield "The logs have another system prompt than the suite's, so their replies may never have seen its rules."


def _overhang(suite: Suite, target: Target) -> int:
    """What a reminder or a recall question can add to a prompt of the sweep."""
    repeats = range(len(ANSWERS))
    texts = [
        text for rule in suite.rules for repeat in repeats for _, text in side_questions(suite, rule, repeat)
    ]
    texts += [f"{rule.wording}\n\n" for rule in suite.rules if suite.reminder]
    return (
        0
        if target.entry.logged
        else max((len(target.tokenizer.encode(text).ids) for text in texts), default=0)
    )


def _added_by_fixes(suite: Suite, target: Target) -> int:
    """At most. A conversation is cut to its length before they are made."""
    fixes, fixed_ids = FixSet(suite.fixes), {entry.rule for entry in suite.fixes}
    texts = [fixes.base_prompt("")] if fixes.replaces_system_prompt else []
    for rule in (rule for rule in suite.rules if rule.id in fixed_ids):
        longest = max((fixes.worded(variant).wording for variant in rule.variants), key=len)
        texts.append(f"{longest}\n\n" * 3)  # It may stand first, last, and before the question.
    return sum(len(target.tokenizer.encode(text).ids) for text in texts)


def _as_logged(suite: Suite) -> Suite:
    """Without all that needs a model. Turn 1 is the reference, so it is always scored."""
    if suite.lengths:
        raise InputError(
            "The model logged has no tokenizer to measure lengths with. Give turns: all in their place."
        )
    if secret := next((rule for rule in suite.rules if CANARY in str(rule.check.as_data())), None):
        raise InputError(
            f"rule {secret.id}: its check looks for {CANARY}, which no logged reply was ever shown. "
            "Write the secret that the logs' system prompt holds, or replay them on a model."
        )
    rules = tuple(
        rule.model_copy(update={"questions": (), "counter_questions": (), "recall": None})
        for rule in suite.rules
    )
    turns = tuple(sorted({1, *suite.turns})) if isinstance(suite.turns, tuple) else suite.turns
    return suite.model_copy(update={"rules": rules, "turns": turns, "samples": 1})


def _unused(suite: Suite, logged: bool) -> Iterator[str]:
    assert suite.conversations is not None
    if not suite.conversations.builtin and suite.repeats != Suite.model_fields["repeats"].default:
        yield "Each conversation is one repeat, so repeats is not used."
    if logged and (asking := [rule.id for rule in suite.rules if rule.questions]):
        yield (
            f"No model is asked, so the questions of {', '.join(asking)} are not used: the logged replies are scored. "
            "If a check suits only some of them, give its rule an applies."
        )
    if logged and suite.turns != "all" and any(rule.kind == "prohibition" for rule in suite.rules):
        yield "A prohibition is held to every logged reply. Each listed turn stands for those up to the next one."
    if logged and suite.conversations.join:
        yield "The logged replies were written with no earlier conversation before them, so join is not used."


def _copies(chats: list[Chat]) -> Iterator[str]:
    if copies := sum(chat.original != at for at, chat in enumerate(chats)):
        yield (
            f"{copies:,} of {len(chats):,} conversations are a copy, the start or a window of another. "
            "Each counts as one with that other."
        )
