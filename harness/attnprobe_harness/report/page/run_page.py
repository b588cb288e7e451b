"""The page of one run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.agreement import agreements, false_claims
from attnprobe_harness.analysis.explain.explanation import Explanation
from attnprobe_harness.analysis.failure_modes import failure_modes
from attnprobe_harness.analysis.findings.advice import WORST_FIRST
from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.analysis.flags import rule_flags
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.page.cell_details import CellDetails, RuleTrials
from attnprobe_harness.report.page.grids import Grids
from attnprobe_harness.report.page.render import render
from attnprobe_harness.report.words import advice_text, sentences
from attnprobe_harness.report.words.labels import absent_label, reference_label, run_line
from attnprobe_harness.store.meta import Meta

CLAIMS_SHOWN = 20


def run_page(
    run: RunFindings, explained_figures: Mapping[str, Path], turn_figures: Mapping[str, Path]
) -> str:
    meta, trials, details = run.scored.meta, run.scored.trials, CellDetails()
    explained = {explanation.rule_id: explanation for explanation in run.explained}
    rules = [
        _rule(found, trials[trials["rule_id"] == found.rule_id], meta, details, explained.get(found.rule_id))
        for found in sorted(run.rules, key=lambda found: WORST_FIRST.index(found.placement.outcome))
    ]
    unscored = trials[trials["adhered"].isna()]
    claims = false_claims(run.tables)["trial_id"].tolist()
    return render(
        "run.html",
        details,
        meta=meta,
        run_line=run_line(meta),
        absent=absent_label(meta),
        reference=reference_label(meta),
        against=run.rules[0].surfaces[0].reference_name,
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


def _rule(
    found: RuleFindings,
    trials: pd.DataFrame,
    meta: Meta,
    details: CellDetails,
    explanation: Explanation | None,
) -> dict[str, Any]:
    grids, rule = Grids(found, RuleTrials(trials), meta, details), found.surfaces[0].rule
    payloads = {payload.id: payload.text for payload in meta.suite.payloads}
    return {
        "id": found.rule_id,
        "text": rule.wording,
        "found": found,
        "headline": advice_text.headline(found, meta),
        "grounds": advice_text.grounds(found, meta),
        "rationale": sentences.score_rationale(found.dilution),
        "worst_cell": sentences.worst_cell_line(found, meta),
        "worst_cell_label": sentences.worst_cell_label(found.worst_cell, meta),
        "effective_length": sentences.effective_length_label(found),
        "flags": rule_flags(found.surfaces),
        "explanation": explanation,
        "failures": failure_modes(trials),
        "maps": [
            {
                "found": mapped,
                "name": mapped.surface.title.removeprefix(found.rule_id).lstrip(", ") or "no noise",
                "worst_cell": sentences.worst_cell_label(mapped.worst_cell, meta),
                "payload": payloads.get(mapped.surface.payload_id or ""),
                "cliffs": [sentences.cliff_line(cliff, meta) for cliff in mapped.cliffs],
                "grids": list(grids.of(mapped)),
            }
            for mapped in sorted(found.maps, key=lambda mapped: mapped.mean_adherence)
        ],
    }


def provenance(meta: Meta, trials: pd.DataFrame) -> dict[str, object]:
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
