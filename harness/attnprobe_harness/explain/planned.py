"""One intervention to be, and what `explain` and a user's own experiment both make them from."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import pandas as pd

from attnprobe_harness.backends.protocol import Intervention, Target
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.explain.settings import Heads
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.prompts.prompt import Spans
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import UNFILLED, Row
from attnprobe_harness.store.replies import packed_detail
from attnprobe_harness.trials.arms.core import BASELINE

METHOD_VERSION = 1  # raise it when an intervention changes, so that no stored reply is taken for the new one

# Within a repeat, a trial's stage follows that of the trial whose attention it aims for.
STAGES = {UNFILLED: 0, "starve": 2, "knock_out": 3, "mask_filler": 4}
ON_THE_LONG_PROMPT = 1
KEPT_TOKENS, KEPT_ONE_IN = 64, 8  # thinning keeps the lesser: so many tokens, or this share of the filler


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
    level: float | None = None  # a mass to reach in those heads, in place of an `aim`
    request_id: str = ""
    experiment: str | None = None  # the name of a user's own

    @property
    def round(self) -> tuple[int, int]:
        """Its repeat and its stage. No trial waits for another of its round."""
        return self.source["repeat"], STAGES.get(self.name, ON_THE_LONG_PROMPT)

    @property
    def dose(self) -> float | None:
        return self.change.bias if self.change.bias and math.isfinite(self.change.bias) else None

    @property
    def trial_id(self) -> str:
        return digest(self.request_id, self.source["trial_id"], self.reference["trial_id"], self._full_name)

    @property
    def _full_name(self) -> str:
        return f"{self.name} of {self.experiment}" if self.experiment else self.name

    def columns(self) -> Row:
        ids = {
            "trial_id": self.trial_id,
            "case_id": digest(self.source["case_id"], self._full_name, self.dose),
        }
        return ids | {
            "source_trial_id": self.source["trial_id"],
            "intervention": self.name,
            "bias": self.dose,
            "experiment": self.experiment,
        }

    def planned(self) -> Row:
        ids = {"source_id": self.source["trial_id"], "reference_id": self.reference["trial_id"]}
        return {
            "trial_id": self.trial_id,
            "rule_id": self.source["rule_id"],
            "experiment": self.experiment,
            **ids,
        }


class Pair:
    """A trial of the sweep and its counterpart with no filler, on which interventions are planned."""

    def __init__(self, run: RunFolder, target: Target, rule: Rule, source: Row, reference: Row) -> None:
        self.source, self.reference, self._target = source, reference, target
        long, short = (packed_detail(run, row["measurement_id"]) for row in (source, reference))
        self.spans, self.short_spans = with_thinned(long["spans"]), short["spans"]
        self.rows, self.short_rows = _question_rows(long, source), _question_rows(short, reference)
        self._expect = _expected(target, rule, reference, short)

    def trial(
        self,
        name: str,
        on: Row,
        aim: PlannedTrial | None = None,
        only: Heads | None = None,
        level: float | None = None,
        **change: Any,
    ) -> PlannedTrial:
        """`on` is the source or the reference."""
        if aim:
            change["rows"] = min(self.rows, self.short_rows)
        plan = Intervention(**change, expect=self._expect)
        ranges = (self.spans if on is self.source else self.short_spans)[plan.span]
        own = on["prompt_tokens"] - sum(stop - start for start, stop in ranges) if plan.hidden else self.rows
        made = PlannedTrial(
            name, self.source, self.reference, on, own, plan, aim.request_id if aim else None, only, level
        )
        asked = (on["measurement_id"], plan.key, made.aim, only, *([] if level is None else [level]))
        return replace(made, request_id=digest(METHOD_VERSION, self._target.fingerprint, asked))

    def unfilled(self) -> PlannedTrial:
        return self.trial(UNFILLED, self.reference, rows=self.short_rows, traced=True)

    def unbiased(self, name: str = "unbiased") -> PlannedTrial:
        return self.trial(name, self.source, rows=self.rows, traced=True)

    def near(self, span: str = "rule", like: str = "rule") -> tuple[str, int]:
        """The move that ends `span` as far before the question as `like` ends with no filler."""
        then = self.reference["prompt_tokens"] - self.short_rows - self.short_spans[like][-1][1]
        return span, int(self.room_after(span) - then)

    def room_after(self, span: str) -> int:
        """The tokens between it and the question rows."""
        return int(self.source["prompt_tokens"] - self.rows - self.spans[span][-1][1])


def usable_rows(trials: pd.DataFrame, followable: Collection[str]) -> list[Row]:
    """Those whose very prompt is known, and holds the rule: a chat template may have dropped it."""
    has_rule = trials["position"].notna() | trials["conversation_id"].isna()
    rows: Any = trials[trials["case_id"].isin(followable) & has_rule].to_dict("records")
    return list(rows)


def counterparts(rows: Sequence[Row]) -> dict[tuple[object, ...], Row]:
    """The trials with no filler, by `counterpart`."""
    return {counterpart(row, row["payload_id"]): row for row in rows if row["arm"] == BASELINE}


def counterpart(row: Row, payload: str | None) -> tuple[object, ...]:
    return row["repeat"], row["asked"], row["sample"], payload


def with_thinned(spans: Spans) -> Spans:
    """Adds the span that thinning hides. The end of each run of filler stays, or what follows it has no neighbours."""
    if "filler" not in spans:
        return spans
    kept = min(KEPT_TOKENS, sum(stop - start for start, stop in spans["filler"]) // KEPT_ONE_IN)
    return {
        **spans,
        "thinned": [(start, stop - kept) for start, stop in spans["filler"] if stop - kept > start],
    }


def other_heads(shape: tuple[int, ...], heads: Heads, source: Row) -> Heads:
    """A new draw for each trial, so that the comparison does not rest on one lucky set."""
    others = [(i, j) for i in range(shape[0]) for j in range(shape[1]) if (i, j) not in heads]
    return tuple(Random(seed_from("heads", source["case_id"])).sample(others, len(heads)))


def _expected(target: Target, rule: Rule, reference: Row, detail: Row) -> tuple[int, ...]:
    if rule.expect is None or reference["reasoning"]:
        return ()
    # After some templates a reply opens with a space or a line break, which is part of its first token.
    opening = re.split(r"\S", detail["raw_reply"], maxsplit=1)[0]
    tokenizer, text = target.tokenizer, rule.expect.replace(CANARY, reference["canary"])
    return tuple(tokenizer.encode(opening + tokenizer.escape_special_tokens(text)).ids.tolist())


def _question_rows(detail: Row, trial: Row) -> int:
    """From the question to the prompt's end, or from the last filler, rule or payload where that is later."""
    spans, length = detail["spans"], trial["prompt_tokens"]
    stops = [stop for name in ("filler", "rule", "payload") for _, stop in spans.get(name, ())]
    return max(length - max(spans.get("question", [[length]])[0][0], *stops), 1)
