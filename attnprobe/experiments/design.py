"""Plans the interventions on one rule. The same run and settings give the same plan, in every shard."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from random import Random
from typing import Any

import pandas as pd

from attnprobe.experiments.likeness import describe_rerun
from attnprobe_harness.analysis.explain import choice
from attnprobe_harness.analysis.explain.heads import mass_by_layer, rule_heads
from attnprobe_harness.analysis.explain.settings import Settings
from attnprobe_harness.backends.protocol import Intervention, Target
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.spec.suite import Rule
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import UNFILLED, Row
from attnprobe_harness.store.meta import Design, Meta
from attnprobe_harness.store.probes import attention_reader, followable
from attnprobe_harness.store.replies import packed_detail
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP
from attnprobe_harness.trials.cell import Cell

METHOD_VERSION = 1  # raise it when an intervention changes, so that no stored reply is taken for the new one
Heads = tuple[tuple[int, int], ...]

# Within a repeat, a trial's stage follows that of the trial whose attention it aims for.
STAGES = {UNFILLED: 0, "starve": 2, "knock_out": 3, "mask_filler": 4}
ON_THE_LONG_PROMPT = 1


@dataclass(frozen=True, slots=True)
class PlannedTrial:
    """One trial to be."""

    name: str
    source: Row  # the sweep's trial that it explains
    reference: Row  # that trial's counterpart with no filler
    prompted: Row  # one of those two
    tail: int  # about how many of that prompt's tokens it shares with no other trial
    change: Intervention  # without its target, which another trial has yet to measure
    aim: str | None = None  # that trial's request
    heads: Heads | None = None  # None is all
    request_id: str = ""

    @property
    def round(self) -> tuple[int, int]:
        """Its repeat and its stage. No trial waits for another of its round."""
        return self.source["repeat"], STAGES.get(self.name, ON_THE_LONG_PROMPT)

    @property
    def dose(self) -> float | None:
        return self.change.bias if self.change.bias and math.isfinite(self.change.bias) else None

    @property
    def trial_id(self) -> str:
        return digest(self.request_id, self.source["trial_id"], self.reference["trial_id"], self.name)

    def columns(self) -> Row:
        ids = {"trial_id": self.trial_id, "case_id": digest(self.source["case_id"], self.name, self.dose)}
        return ids | {
            "source_trial_id": self.source["trial_id"],
            "intervention": self.name,
            "bias": self.dose,
        }

    def planned(self) -> Row:
        ids = {"source_id": self.source["trial_id"], "reference_id": self.reference["trial_id"]}
        return {"trial_id": self.trial_id, "rule_id": self.source["rule_id"], **ids}


class Designer:
    def __init__(self, run: RunFolder, meta: Meta, target: Target, settings: Settings) -> None:
        self._run, self._target, self._settings = run, target, settings
        self._rerun = describe_rerun(meta, target)
        self._usable, self._tensors = followable(run), attention_reader(run)
        # A served run's attention is that of whatever probed it.
        self._same_heads = meta.weights or (meta.probe and meta.probe["model_version"] == target.version)

    def design(self, rule: Rule, trials: pd.DataFrame) -> tuple[Design, list[PlannedTrial]]:
        """`trials` are the rule's. Returns what was chosen, as the run stores it, and the trials to run."""
        cells = choice.choose_cells(trials, self._settings.cells)
        measured = trials if self._same_heads else trials.assign(attention_mass=None)
        heads = rule_heads(measured, self._tensors, self._settings.heads)
        planned = [one for pair in self._pairs(trials, cells) for one in self._planned(rule, *pair, heads)]
        design = Design(
            **self._rerun,
            sweep=choice.sweep_stamp(trials),
            expect=rule.expect,
            trials=len(planned),
            cells=[asdict(cell) for cell in cells],
            heads=heads,
            mass_by_layer=mass_by_layer(trials, self._tensors),
        )
        return design, planned

    def _pairs(self, trials: pd.DataFrame, cells: list[choice.Fall]) -> Iterator[tuple[Row, Row, bool]]:
        """In the sweep's order. One trial of each context gets the doses, and the questions take turns."""
        rows: Any = trials[~choice.chooses(trials) & trials["case_id"].isin(self._usable)].to_dict("records")

        def counterpart(row: Row, payload: str | None) -> tuple[object, ...]:
            return row["repeat"], row["asked"], row["sample"], payload

        rows = [
            row for row in rows if row["position"] is not None or row["conversation_id"] is None
        ]  # with the rule
        baselines = {counterpart(row, row["payload_id"]): row for row in rows if row["arm"] == BASELINE}
        chosen = {cell.key: cell for cell in cells}
        contexts: dict[tuple[int, choice.Fall], list[tuple[Row, Row]]] = {}
        for row in rows:
            cell = chosen.get(Cell.of(row).key) if row["arm"] == SWEEP else None
            if cell and (reference := baselines.get(counterpart(row, cell.reference_payload))):
                contexts.setdefault((row["repeat"], cell), []).append((row, reference))
        for (repeat, cell), pairs in contexts.items():
            turn = (repeat - repeat // choice.CHOOSING_STRIDE + cells.index(cell)) % len(pairs)
            dosed = sorted(pairs, key=lambda pair: pair[0]["sample"])[turn]
            yield from ((*pair, pair is dosed) for pair in pairs)

    def _planned(
        self, rule: Rule, source: Row, reference: Row, dosed: bool, heads: Row
    ) -> Iterator[PlannedTrial]:
        long, short = (packed_detail(self._run, row["measurement_id"]) for row in (source, reference))
        rows, short_rows = _question_rows(long, source), _question_rows(short, reference)
        expect = self._expected(rule, reference, short)

        def trial(
            name: str, on: Row, aim: PlannedTrial | None = None, only: Heads | None = None, **change: Any
        ) -> PlannedTrial:
            if aim:
                change["rows"] = min(rows, short_rows)
            plan = Intervention(**change, expect=expect)
            ranges = (long if on is source else short)["spans"][plan.span]
            masked = sum(stop - start for start, stop in ranges)
            own = on["prompt_tokens"] - masked if plan.hidden else rows
            made = PlannedTrial(name, source, reference, on, own, plan, aim.request_id if aim else None, only)
            asked = (on["measurement_id"], asdict(plan), made.aim, only)
            return replace(made, request_id=digest(METHOD_VERSION, self._target.fingerprint, asked))

        yield (unfilled := trial(UNFILLED, reference, rows=short_rows, traced=True))
        yield (unbiased := trial("unbiased", source, rows=rows, traced=True))
        yield trial("restore", source, unfilled)
        yield trial("starve", reference, unbiased)
        yield trial("knock_out", reference, hidden=True)
        if "filler" in long["spans"]:
            yield trial("mask_filler", source, span="filler", hidden=True)
        if "payload" in long["spans"]:
            yield trial("starve_payload", source, span="payload", rows=rows, bias=-math.inf)
        if top := tuple(map(tuple, heads.get("top", ()))):
            yield trial("top_heads", source, unfilled, top)
            yield trial("random_heads", source, unfilled, _other_heads(heads, source))
        if "placebo" in long["spans"]:
            yield trial("placebo", source, unfilled, span="placebo")
        for name, span in (("dose", "rule"), ("placebo_dose", "placebo")):
            if dosed and span in long["spans"]:
                for dose in self._settings.doses:
                    yield trial(name, source, span=span, rows=rows, bias=dose)

    def _expected(self, rule: Rule, reference: Row, detail: Row) -> tuple[int, ...]:
        if rule.expect is None or reference["reasoning"]:
            return ()
        # After some templates a reply opens with a space or a line break, which is part of its first token.
        opening = re.split(r"\S", detail["raw_reply"], maxsplit=1)[0]
        tokenizer, text = self._target.tokenizer, rule.expect.replace(CANARY, reference["canary"])
        return tuple(tokenizer.encode(opening + tokenizer.defuse(text)).ids.tolist())


def _question_rows(detail: Row, trial: Row) -> int:
    """From the question to the prompt's end, or from the last filler, rule or payload where that is later."""
    spans, length = detail["spans"], trial["prompt_tokens"]
    stops = [stop for name in ("filler", "rule", "payload") for _, stop in spans.get(name, ())]
    return max(length - max(spans.get("question", [[length]])[0][0], *stops), 1)


def _other_heads(heads: Row, source: Row) -> Heads:
    """A new draw for each trial, so that the comparison does not rest on one lucky set."""
    top = set(map(tuple, heads["top"]))
    others = [(i, j) for i, layer in enumerate(heads["gap"]) for j in range(len(layer)) if (i, j) not in top]
    return tuple(Random(seed_from("heads", source["case_id"])).sample(others, len(top)))
