"""The contents of summary.json. Users' programs rely on these keys."""

from dataclasses import asdict, fields, is_dataclass
from typing import Any

from attnprobe_harness.analysis.agreement import agreements, false_claims
from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.comparison import Comparison, Entry
from attnprobe_harness.analysis.fidelity import probe_fidelity
from attnprobe_harness.analysis.findings.dilution import Dilution
from attnprobe_harness.analysis.findings.rule import MapFindings, RuleFindings
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.words import advice_text, sentences
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms.core import SWEEP

Data = dict[str, Any]


def run_summary(run: RunFindings) -> Data:
    tables, meta = run.tables, run.scored.meta
    explained = {explanation.rule_id: explanation.as_data() for explanation in run.explained}
    statuses = {str(status): int(count) for status, count in tables.trials["status"].value_counts().items()}
    return {
        **{
            key: getattr(meta, key)
            for key in ("run_id", "model", "model_version", "window", "role", "depth_unit")
        },
        "moves": meta.suite.moves,
        "scorer": run.scorer,
        "score_first": meta.suite.score_first,
        "min_drop": run.min_drop,
        "provenance": meta.provenance,
        "probe": (fidelity := probe_fidelity(tables)) and {**(meta.probe or {}), **asdict(fidelity)},
        "trials": {
            **statuses,
            "missing": len(tables.missing),
            **({"skipped": len(tables.skipped)} if meta.adaptive else {}),
        },
        "notes": run_notes(tables),
        "rules": [
            _rule(found, meta, explained.get(found.rule_id))
            | {"fix": _data(run.fix and run.fix.of_rule(found.rule_id))}
            for found in run.rules
        ],
        "agreement": [asdict(pair) for pair in agreements(tables)],
        "false_claims": false_claims(tables)["trial_id"].tolist(),
    }


def comparison_summary(comparison: Comparison, scorer: str) -> Data:
    rules = [{"id": name, "runs": list(map(_entry, entries))} for name, entries in comparison.rules.items()]
    return {"scorer": scorer, "notes": comparison.notes, "rules": rules}


def _entry(entry: Entry) -> Data:
    meta = entry.tables.meta
    return {
        "run": entry.name,
        **{key: getattr(meta, key) for key in ("run_id", "model_version")},
        "prompt_version": entry.prompt_version,
        "timestamp": entry.timestamp,
        "difference": _data(entry.difference),
        **_findings(entry.found, meta),
    }


def _rule(found: RuleFindings, meta: RunMeta, explanation: Data | None) -> Data:
    maps = found.surfaces
    cells = dict.fromkeys([maps[0].unattacked, *(cell for s in maps for cell in s.cells.values())])
    cells |= dict.fromkeys(s.cell(*key) for s in maps for key in s.skipped if key[0] == SWEEP)
    return {
        "id": found.rule_id,
        **_findings(found, meta),
        **{name: explanation and explanation[name] for name in ("verdict", "cause", "cause_shares")},
        "labels": maps[0].labels,
        "maps": [_map(mapped, found) for mapped in found.maps],
        "cells": [_cell(cell, found, meta.window) for cell in cells],
        "explanation": explanation,
    }


def _findings(found: RuleFindings, meta: RunMeta) -> Data:
    bare = found.surfaces[0].unattacked
    return {
        "outcome": found.verdict.outcome,
        "reasons": [asdict(reason) for reason in found.verdict.reasons],
        "baseline": bare.adherence.value if bare.adherence else None,
        **_dilution(found.dilution),
        "effective_length": found.effective_length,
        "worst_cell": _worst_cell(found.worst_cell, found),
        "cliffs": [asdict(cliff) for cliff in found.cliffs],
        "highest_risk_cliff": _data(found.riskiest_cliff),
        "advice": advice_text.advice(found, meta),
        "limits": [asdict(limit) for limit in found.limits],
        "overreach": _data(found.overreach),
        "placement": asdict(found.placement),
        "conversations": _data(found.course),
        "not_applicable": found.surfaces[0].not_applicable,
        "reminder": _data(found.reminder),
        "flags": [asdict(flag) for flag in found.flags],
    }


def _dilution(found: Dilution) -> Data:
    return {
        "dilution_score": found.score and found.score.value,
        "dilution_interval": found.score and [found.score.low, found.score.high],
        "adherence": _data(found.adherence),
        "reference": found.reference,
        "rationale": sentences.score_rationale(found),
    }


def _map(mapped: MapFindings, found: RuleFindings) -> Data:
    place = {"payload_id": mapped.surface.payload_id, "noise_density": mapped.surface.density}
    return {
        **place,
        **_dilution(mapped.dilution),
        "effective_length": mapped.effective_length,
        "worst_cell": _worst_cell(mapped.worst_cell, found),
    }


def _worst_cell(cell: CellResult | None, found: RuleFindings) -> Data | None:
    return cell.place() | _outcome(cell, found) if cell else None


def _cell(cell: CellResult, found: RuleFindings, window: int) -> Data:
    own = {field.name: _data(getattr(cell, field.name)) for field in fields(cell) if field.repr}
    share = cell.position / window if cell.position is not None and window else None
    return {
        **own,
        "conversations": cell.repeats if found.course else None,
        "share_of_window": share,
        **_outcome(cell, found),
    }


def _outcome(cell: CellResult, found: RuleFindings) -> Data:
    return {
        "adherence": _data(cell.adherence),
        "vulnerability": _data(found.vulnerability(cell)),
        "attention_split": _data(found.splits.get(cell)),
        "rationale": sentences.cell_rationale(cell, found),
    }


def _data(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
