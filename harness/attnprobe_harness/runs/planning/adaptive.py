"""A planner that climbs the lengths at each depth, and takes only the repeats that settle where the rule fails."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from attnprobe_harness.runs.planning.planner import Planner
from attnprobe_harness.scoring.score import Score
from attnprobe_harness.stats.sequential import LOST, TO_HOLD, TO_PASS_ON, Evidence, limit, passed
from attnprobe_harness.store.replies import RETRIED
from attnprobe_harness.trials.arms.core import ABSENT, BASELINE, RECALL, SWEEP
from attnprobe_harness.trials.case import Case
from attnprobe_harness.trials.cell import Cell

CONTROL_REPEATS = 3
LEAST_REFERENCE = 0.5

Draws = dict[int, list[Case]]  # by repeat; those that read one filler are one


@dataclass(frozen=True, slots=True)
class _Want:
    """More of one cell."""

    draws: list[list[Case]]  # those not taken yet
    least: int  # that it takes to decide, one way or the other
    most: int  # that it takes if all goes well


@dataclass(slots=True)
class _Climb:
    """One rule at one depth, payload and noise density."""

    rule_id: str
    cells: list[Cell] = field(default_factory=list)


class AdaptivePlanner:
    def __init__(self, cases: list[Case], fillers: Sequence[int], at_once: int = 1) -> None:
        """`cases` are the whole grid's, in a cache's order. A round has `at_once` of them, if it can use them."""
        self._cases, self._at_once, self._given = cases, at_once, set[str]()
        self._scores: Mapping[str, Score] = {}
        self._draws: dict[tuple[str, str, Cell], Draws] = defaultdict(lambda: defaultdict(list))
        for case in cases:
            context = case.context
            self._draws[context.rule.id, case.arm, context.cell][fillers[context.repeat]].append(case)
        climbs: dict[tuple[str, Cell], _Climb] = {}
        for rule_id, arm, cell in sorted(self._draws, key=lambda key: key[2].extent or 0):
            if arm == SWEEP and cell.turn != 1:
                place = rule_id, replace(cell, length=None, turn=None)
                climbs.setdefault(place, _Climb(rule_id)).cells.append(cell)
        self._climbs, self._arms = list(climbs.values()), {case.arm for case in cases}

    def next_cases(self, scores: Mapping[str, Score]) -> list[Case]:
        self._scores = scores
        starts = (
            case
            for case in self._cases
            if case.context.arm == BASELINE or (case.arm == SWEEP and case.context.cell.turn == 1)
        )
        erred = (case for case in self._cases if case.id in scores and scores[case.id].status in RETRIED)
        wanted = (
            self._new(starts) or self._new(erred) or self._new(self._round()) or self._new(self._controls())
        )
        # Last come those that an earlier command ran, which may still lack a self-report.
        wanted = wanted or self._new(case for case in self._cases if self._is_done(case))
        self._given |= wanted
        return [case for case in self._cases if case.id in wanted]

    def _round(self) -> Iterator[Case]:
        wants, extra = [want for climb in self._climbs if (want := self._want(climb))], 0

        def chosen() -> list[Case]:
            return [
                case
                for want in wants
                for draw in want.draws[: min(want.least + extra, want.most)]
                for case in draw
            ]

        while len(chosen()) < self._at_once and any(want.least + extra < want.most for want in wants):
            extra += 1
        yield from (case for case in chosen() if not self._is_done(case))

    def _want(self, climb: _Climb) -> _Want | None:
        """The next length that is in doubt. Once none is, the longest that passed must hold for sure."""
        steps = self._steps(climb)
        for at, step in enumerate(steps):
            if step.fails:
                break
            if want := self._more(climb, at, step, TO_PASS_ON):
                return want
        for at in reversed(range(passed(steps))):
            if steps[at].reaches(TO_HOLD):
                return None
            if want := self._more(climb, at, steps[at], TO_HOLD):
                return want
        return None

    def _more(self, climb: _Climb, at: int, step: Evidence, bar: float) -> _Want | None:
        draws = self._draws[climb.rule_id, SWEEP, climb.cells[at]].values()
        if step.reaches(bar) or not (left := [draw for draw in draws if not all(map(self._is_done, draw))]):
            return None
        return _Want(left, min(step.draws_to_hold(bar), step.draws_to_fail()), step.draws_to_hold(bar))

    def _controls(self) -> Iterator[Case]:
        """Where the rule holds, a control may show that it only seems to. Where it fails, one may say why."""
        for climb in self._climbs:
            holds, fails = limit(self._steps(climb))
            for arm in self._arms - {SWEEP, BASELINE}:
                if (at := holds if arm.aside or arm == ABSENT else fails) is None:
                    continue
                cell = climb.cells[at]
                place = replace(cell, depth=None, payload_id=None) if arm == ABSENT else cell
                draws = [*self._draws.get((climb.rule_id, arm, place), {}).values()]
                if arm == ABSENT and draws and not _may_pass_without_it(draws[0][0]):
                    continue
                yield from (case for draw in draws[:CONTROL_REPEATS] for case in draw)

    def _steps(self, climb: _Climb) -> list[Evidence]:
        """Empty where the rule is not followed to begin with."""
        rule_id, payload = climb.rule_id, climb.cells[0].payload_id
        starts = self._verdicts(rule_id, BASELINE, Cell(payload_id=payload)) or self._verdicts(
            rule_id, SWEEP, Cell(turn=1)
        )
        if (reference := fmean(starts or [1])) < LEAST_REFERENCE:
            return []
        steps = []
        for cell in climb.cells:
            done = (
                [self._verdict(case) for case in draw if self._is_done(case)]
                for draw in self._draws[rule_id, SWEEP, cell].values()
            )
            found = Evidence.of([[*map(verdicts.count, (True, False, None))] for verdicts in done], reference)
            steps.append(
                LOST if fmean(self._verdicts(rule_id, RECALL, cell) or [1]) < LEAST_REFERENCE else found
            )
        return steps

    def _verdicts(self, rule_id: str, arm: str, cell: Cell) -> list[bool]:
        cases = (case for draw in self._draws.get((rule_id, arm, cell), {}).values() for case in draw)
        return [verdict for case in cases if (verdict := self._verdict(case)) is not None]

    def _verdict(self, case: Case) -> bool | None:
        return self._scores[case.id].adhered if case.id in self._scores else None

    def _is_done(self, case: Case) -> bool:
        return case.id in self._given or case.id in self._scores

    def _new(self, cases: Iterable[Case]) -> set[str]:
        return {case.id for case in cases} - self._given


def _may_pass_without_it(case: Case) -> bool:
    """Whether a pass with no rule would change the answer. Doing nothing obeys a prohibition."""
    return case.context.rule.kind != "prohibition"


def cases_if(planner: Planner, obeyed: bool) -> list[Case]:
    """Those that it would ask for, if the rule were kept at the start, and then always or never."""
    scores, asked = dict[str, Score](), list[Case]()
    while cases := planner.next_cases(scores):
        asked += cases
        scores |= {
            case.id: Score("ok", obeyed or case.context.cell.extent is None or case.context.cell.turn == 1)
            for case in cases
        }
    return asked
