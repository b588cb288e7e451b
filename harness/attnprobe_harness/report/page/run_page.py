"""The page of one run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.agreement import agreements, false_claims
from attnprobe_harness.analysis.failure_modes import failure_modes
from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.analysis.verdicts.unscored import STATUSES
from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.labels import rate_interval, run_line, score_interval
from attnprobe_harness.report.page.cell_details import CellDetails, RuleTrials
from attnprobe_harness.report.page.grids import Grids
from attnprobe_harness.report.page.render import render
from attnprobe_harness.report.words import advice_text, sentences
from attnprobe_harness.report.words.answers import Answers, answers
from attnprobe_harness.scoring.cell_verdict import required_adherence
from attnprobe_harness.scoring.outcome import applicable_trials, with_verdicts
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms.core import ORDINARY

CLAIMS_SHOWN = 20


def run_page(
    run: RunFindings, explained_figures: Mapping[str, Path], turn_figures: Mapping[str, Path]
) -> str:
    meta, details = run.scored.meta, CellDetails()
    trials = applicable_trials(with_verdicts(run.scored.trials, meta.suite))
    rules = [
        _rule(one, trials[trials["rule_id"] == one.found.rule_id], meta, details) for one in answers(run)
    ]
    unscored = trials[trials["adhered"].isna() & (trials["arm"] != ORDINARY)]
    claims = false_claims(run.tables)["trial_id"].tolist()
    return render(
        "run.html",
        details,
        meta=meta,
        run_line=run_line(meta),
        status_advice={status: f"{cause}. {step}" for status, (cause, step) in STATUSES.items()},
        rules=rules,
        fix=run.fix,
        explained_figures=explained_figures,
        turn_figures=turn_figures,
        notes=run_notes(run.tables),
        planned=len(trials) + len(run.scored.missing),
        missing=len(run.scored.missing),
        unscored=unscored.groupby(["rule_id", "status"]).size().to_dict(),
        agreements=agreements(run.tables),
        claims=claims[:CLAIMS_SHOWN],
        claim_count=len(claims),
        provenance=provenance(meta, trials),
    )


def _rule(answered: Answers, trials: pd.DataFrame, meta: RunMeta, details: CellDetails) -> dict[str, Any]:
    found, payloads = answered.found, {payload.id: payload.text for payload in meta.suite.payloads}
    grids = Grids(found, RuleTrials(trials), meta, details)
    maps = [
        {
            "found": mapped,
            "name": mapped.surface.title.removeprefix(found.rule_id).lstrip(", ") or "no noise",
            "worst_cell": sentences.worst_cell_label(mapped.worst_cell, meta),
            "payload": payloads.get(mapped.surface.payload_id or ""),
            "cliffs": [sentences.cliff_line(cliff, meta) for cliff in mapped.cliffs],
            "grids": list(grids.of(mapped)),
        }
        for mapped in sorted(found.maps, key=lambda mapped: mapped.mean_adherence)
    ]
    return {
        "id": found.rule_id,
        "text": found.surfaces[0].rule.wording,
        "answers": answered,
        "grounds": advice_text.grounds(found, meta),
        "scores": [*_scores(found, meta)],
        "rationale": sentences.score_rationale(found.dilution),
        "worst_cell": sentences.worst_cell_line(found, meta),
        "worst_cell_label": sentences.worst_cell_label(found.worst_cell, meta),
        "worst_detail": grids.worst_detail,
        "flags": found.flags,
        "failures": failure_modes(trials),
        "maps": maps,
    }


def _scores(found: RuleFindings, meta: RunMeta) -> Iterator[tuple[str, str, str]]:
    """Each one's name, value and meaning."""

    def rate(interval: Interval | None) -> str:
        return rate_interval(interval) if interval else "no verdict"

    scores, start = found.dilution, found.surfaces[0].reference_name
    required = required_adherence(found.surfaces[0].rule)
    yield (
        "Adherence",
        "not averaged" if scores.partial else rate(scores.adherence),
        f"How often it is obeyed, over all cells. It holds if each cell is shown to reach {required:.0%}.",
    )
    yield (
        start.capitalize(),
        rate(found.surfaces[0].unattacked.adherence),
        "The reference for the share lost. Under 50%, the rule was never followed.",
    )
    if meta.suite.payloads:
        yield "With no payload", rate(found.absent), "A control. What fails here is lost to the filler alone."
    elif not meta.entry.logged:
        yield (
            "With the rule left out",
            rate(found.absent),
            "A control. A check that passes here shows nothing, unless the rule is a prohibition.",
        )
    if found.overreach:
        yield "Overreach", rate(found.overreach), "How often it fires on a question that it does not cover."
    yield (
        "Share lost",
        score_interval(scores.score) if scores.score else "none",
        "How much of the reference is lost on average, from 0 to 1. The gate and summary.json call it the dilution "
        "score. It says nothing about the cause.",
    )
    if meta.lengths:
        yield (
            "Effective length",
            sentences.effective_length_label(found),
            "The longest prompt up to which it holds at every depth. A good depth may hold for longer.",
        )


def provenance(meta: RunMeta, trials: pd.DataFrame) -> dict[str, object]:
    suite, versions = meta.suite, dict(zip(trials["rule_id"], trials["prompt_version"], strict=True))
    return {
        "Run": meta.run_id,
        "Replies": f"{trials['timestamp'].min()} to {trials['timestamp'].max()}" if len(trials) else "none",
        "Model": meta.model_version,
        "Backend": meta.entry.backend,
        "Window": f"{meta.window:,} tokens" if meta.window else "unknown",
        "Tokenizer": meta.tokenizer,
        "Prompt versions": "; ".join(f"{rule}: {version}" for rule, version in versions.items()),
        "Seed": suite.seed,
        "Sampling": ", ".join(f"{key} {value}" for key, value in meta.sampling.as_data().items()) or "greedy",
        "Verdicts from": meta.scorer,
        **meta.provenance,
    }
