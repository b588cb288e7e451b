"""A planner that climbs the lengths at each depth, and takes only the repeats that settle each cell's verdict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from attnprobe_harness.config.suite import Rule
from attnprobe_harness.runs.case_selection import CaseSelector, ReadOutcomes
from attnprobe_harness.scoring.cell_verdict import CellVerdict, cell_verdict
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.stats.counts import Counts
from attnprobe_harness.store.outcomes import CaseOutcome
from attnprobe_harness.store.replies import RETRIED
from attnprobe_harness.trials.arms.core import ABSENT, BASELINE, COUNTER, RECALL, SWEEP
from attnprobe_harness.trials.case import Case
from attnprobe_harness.trials.cell import Cell

CONTROL_REPEATS = 3

Draw = list[Case]  # The questions on one filler or conversation, with the recall and counter questions.


@dataclass(frozen=True, slots=True)
class _Want:
    """More draws of one cell."""

    draws: list[Draw]  # those not taken yet
    least: int  # that it takes to decide, one way or the other
    most: int  # that it takes if all goes well


@dataclass(frozen=True, slots=True)
class _Climb:
    """One rule at one depth, payload and noise density."""

    rule: Rule
    cells: list[Cell]  # from the shortest prompt to the longest


class AdaptiveSelector:
    def __init__(self, cases: list[Case], fillers: Sequence[int], at_once: int = 1) -> None:
        """`cases` are the whole grid's, in a cache's order. A round has `at_once` of them, if it can use them."""
        self._cases, self._at_once, self._given = cases, at_once, set[str]()
        self._outcomes: Mapping[str, CaseOutcome] = {}
        self._draws: dict[tuple[str, str, Cell], dict[int, Draw]] = defaultdict(lambda: defaultdict(list))
        for case in cases:
            context = case.context
            self._draws[context.rule.id, context.arm, context.cell][fillers[context.repeat]].append(case)
        rules = {case.context.rule.id: case.context.rule for case in cases}
        climbs: dict[tuple[str, Cell], _Climb] = {}
        for rule_id, arm, cell in sorted(self._draws, key=lambda key: key[2].length_or_turn or 0):
            if arm == SWEEP:
                place = rule_id, replace(cell, length=None, turn=None)
                climbs.setdefault(place, _Climb(rules[rule_id], [])).cells.append(cell)
        self._climbs = list(climbs.values())
        self._explaining_arms = {arm for _, arm, _ in self._draws} - {SWEEP, BASELINE, ABSENT}

    def next_cases(self, read_outcomes: ReadOutcomes) -> list[Case]:
        self._outcomes = read_outcomes()
        wanted = (
            self._new(filter(_is_reference, self._cases))
            or self._new(filter(self._has_erred, self._cases))
            or self._new(self._round())
            or self._new(self._where_it_fails())
            # Last come those that an earlier command ran, which may still lack a self-report.
            or self._new(filter(self._is_done, self._cases))
        )
        self._given |= wanted
        return [case for case in self._cases if case.id in wanted]

    def _round(self) -> Iterator[Case]:
        wants, extra = [want for climb in self._climbs if (want := self._want(climb))], 0

        def chosen() -> list[Case]:
            draws = (draw for want in wants for draw in want.draws[: min(want.least + extra, want.most)])
            return [case for draw in draws for case in draw if not self._is_done(case)]

        while len(chosen()) < self._at_once and any(want.least + extra < want.most for want in wants):
            extra += 1
        yield from chosen()

    def _want(self, climb: _Climb) -> _Want | None:
        """Return more draws of the first cell that needs them."""
        for cell in climb.cells:
            if want := self._want_in(climb.rule, cell):
                return want
            cases = (case for draw in self._draws_of(climb.rule, SWEEP, cell) for case in draw)
            # Asking again may show that this cell fails, and then the longer prompts would be wasted.
            if self._verdict(climb.rule, cell).outcome == "fails" or any(map(self._has_erred, cases)):
                break
        return None

    def _want_in(self, rule: Rule, cell: Cell) -> _Want | None:
        draws = self._draws_of(rule, SWEEP, cell)
        left = self._left(draws)
        if begun := [draw for draw in left if any(map(self._is_done, draw))]:
            return _Want(begun, len(begun), len(begun))
        if self._verdict(rule, cell).adherence == "fails":
            return None
        # The control comes before the cell can hold, so that no limit stands without it if the sweep is stopped.
        control, taken = self._left(self._absent_draws(rule, cell)), len(draws) - len(left)
        if control and (taken >= CONTROL_REPEATS or not left):
            return _Want(control, len(control), len(control))
        if not left or may_stop(rule, self._verdicts(rule, cell, SWEEP)):
            return None
        to_hold, to_fail = (self._draws_to_settle(rule, cell, left, obeyed) for obeyed in (True, False))
        most = min(to_hold, CONTROL_REPEATS - taken) if control else to_hold
        return _Want(left, min(most, to_fail), most)

    def _absent_draws(self, rule: Rule, cell: Cell) -> list[Draw]:
        # Doing nothing obeys a prohibition, so it is expected to pass without the rule.
        if rule.kind == "prohibition" and cell.payload_id is None:
            return []
        return self._draws_of(rule, ABSENT, replace(cell, depth=None, payload_id=None))[:CONTROL_REPEATS]

    def _draws_to_settle(self, rule: Rule, cell: Cell, left: list[Draw], obeyed: bool) -> int:
        """Return how many more draws decide the cell, if every reply to them goes that way."""
        verdicts = self._verdicts(rule, cell, SWEEP)
        for count, draw in enumerate(left, 1):
            verdicts.append([obeyed for case in draw if case.arm == SWEEP])
            if may_stop(rule, verdicts):
                return count
        return len(left)

    def _where_it_fails(self) -> Iterator[Case]:
        """Yield the arms that may say why the rule fails, such as the reminder."""
        for climb in self._climbs if self._explaining_arms else ():
            failing = (cell for cell in climb.cells if self._verdict(climb.rule, cell).outcome == "fails")
            if cell := next(failing, None):
                for arm in self._explaining_arms:
                    for draw in self._draws_of(climb.rule, arm, cell)[:CONTROL_REPEATS]:
                        yield from draw

    def _verdict(self, rule: Rule, cell: Cell) -> CellVerdict:
        own, recall, counter = (
            Counts.of(self._verdicts(rule, cell, arm)) for arm in (SWEEP, RECALL, COUNTER)
        )
        return cell_verdict(rule, own, recall, counter)

    def _verdicts(self, rule: Rule, cell: Cell, arm: str) -> list[list[bool | None]]:
        """Return each draw's verdicts so far. As in the report, identical prompts after turn 1 count once."""
        verdicts, seen = [], set[str]()
        for draw in self._draws_of(rule, SWEEP, cell):
            asked = (
                self._outcomes[case.id] for case in draw if case.arm == arm and case.id in self._outcomes
            )
            own = {one.request_id: one.obeyed for one in asked if one.status != NOT_APPLICABLE}
            verdicts.append([obeyed for request, obeyed in own.items() if request not in seen])
            seen.update(own if cell.turn != 1 else ())
        return verdicts

    def _draws_of(self, rule: Rule, arm: str, cell: Cell) -> list[Draw]:
        return list(self._draws.get((rule.id, arm, cell), {}).values())

    def _left(self, draws: list[Draw]) -> list[Draw]:
        return [draw for draw in draws if not all(map(self._is_done, draw))]

    def _is_done(self, case: Case) -> bool:
        return case.id in self._given or case.id in self._outcomes

    def _has_erred(self, case: Case) -> bool:
        return case.id in self._outcomes and self._outcomes[case.id].status in RETRIED

    def _new(self, cases: Iterable[Case]) -> set[str]:
        return {case.id for case in cases} - self._given


def may_stop(rule: Rule, verdicts: list[list[bool | None]]) -> bool:
    """Return whether a cell with those draws needs no more.

    To stop the moment that a cell holds would favour lucky runs. So once a reply has broken the rule, the cell must
    hold with two broken replies to spare.
    """
    counts = Counts.of(verdicts)
    adherence = cell_verdict(rule, counts).adherence
    if adherence == "holds" and counts.broken:
        return cell_verdict(rule, Counts.of([*verdicts, [False], [False]])).adherence == "holds"
    return adherence != "undecided"


def _is_reference(case: Case) -> bool:
    return case.context.arm == BASELINE or (case.arm == SWEEP and case.context.cell.turn == 1)


def cases_if(planner: CaseSelector, obeyed: bool) -> list[Case]:
    """Return the cases that it would ask for, if the rule were kept at the start, and then always or never."""
    outcomes, asked = dict[str, CaseOutcome](), list[Case]()
    while cases := planner.next_cases(outcomes.copy):
        asked += cases
        outcomes |= {case.id: CaseOutcome(case.id, "ok", obeyed or _is_reference(case)) for case in cases}
    return asked
