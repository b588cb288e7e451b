"""Writes the result of `attnprobe fix`: each rule's outcome, and the notes on what was not tested.

The search picks a winner among the candidate fixes of each lost rule, and validates the winners on held-out trials. A
rule holds if it is obeyed often enough in every cell (prompt length and rule position, or turn). A finding is the
analysis of one rule in the original run, before any fix.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.analysis.notes import KINDS_SHOWN_BY_THE_MAP
from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.instructions import additions, python_lines
from attnprobe_harness.fixes.result import (
    FIX_FILE,
    FIXED_SUITE_FILE,
    CandidateRecord,
    FixResult,
    RuleFix,
    SteeringFix,
    write_fix,
)
from attnprobe_harness.fixes.search.files import prompt_diff, write_fix_files
from attnprobe_harness.fixes.search.search_context import RunToFix, SearchContext
from attnprobe_harness.fixes.search.targets import FixTarget
from attnprobe_harness.fixes.search.trial_runner import is_cut_off
from attnprobe_harness.fixes.search.validation import HeldOutVerdict, ValidatedFixes
from attnprobe_harness.prompts.system_prompt import whole_system_prompt
from attnprobe_harness.report.labels import cell_label
from attnprobe_harness.report.redaction import is_private, without_examples, without_replies
from attnprobe_harness.report.words.answers import where_it_fails
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables, sweep_hash

# The original run may doubt a pass for these reasons, such as that the check passes without the rule too.
# Validation does not test them again, so they still stand with the fix.
REASONS_NOT_RETESTED = (
    "hidden_by_when",
    "passes_absent",
    "control_unknown",
    "disputed",
    "quote_missing",
    "early_turns_only",
    "untested_cells",
)
MOST_LISTED = 3  # A reason gives at most this many cells or candidates in full.


@dataclass(slots=True)
class SearchHistory:
    """What a search has found so far. It is filled as the search goes, so that a stopped one can be reported too."""

    candidates: list[CandidateRecord] = field(default_factory=list)
    # By rule id, this says why selection found no winner. It is shown only if no candidate's record says more.
    no_winner_reasons: dict[str, str] = field(default_factory=dict)
    validated: ValidatedFixes | None = None  # It is None until the search has ended.


def write_result(context: SearchContext, history: SearchHistory) -> FixResult:
    """Write fix.json and, if a fix was confirmed, the files that apply it. Return what fix.json holds."""
    run, runner, validated = context.run, context.evaluator.runner, history.validated
    fixed_suite = _fixed_suite(run.suite, validated)
    fixed_ids = {entry.rule for entry in (fixed_suite or run.suite).fixes}
    original_prompt = context.shared_prompt([rule for rule in run.suite.rules if rule.id in fixed_ids])
    fixed_prompt = whole_system_prompt(fixed_suite or run.suite, original_prompt)
    diff = prompt_diff(whole_system_prompt(run.suite, original_prompt), fixed_prompt)

    notes: list[str] = []
    held_out_runs = {}
    if validated and fixed_suite:
        notes += _notes_on_untested_harm(
            fixed_suite, validated.gains, runner.longest_replies(validated.fixes)
        )
        notes += _notes_on_written_files(fixed_suite, len(context.system_prompts), fixed_prompt)
        held_out_runs["before"] = runner.folder_name("prove", run.suite.fixes)
        held_out_runs["after"] = runner.folder_name("prove", fixed_suite.fixes)
    failed = runner.failed_requests()
    if failed:
        notes.append(
            f"{failed:,} requests failed, and count against the fix. The same command asks them again."
        )

    result = FixResult(
        rules=list(_rule_outcomes(context, history)),
        candidates=history.candidates,
        side_effects=validated.side_effects if validated else [],
        fixes=[entry.as_data() for entry in fixed_suite.fixes] if fixed_suite else [],
        steering=list(_steering_fixes(fixed_suite)) if fixed_suite else [],
        prompt_diff=diff,
        notes=notes,
        complete=validated is not None and not failed,
        model=_without_folders(run.model.entry.model),
        model_version=_without_folders(run.model.version),
        sweep=sweep_hash(run.tables.trials),
        runs=held_out_runs,
    )
    prompt_file = f"{fixed_prompt}\n"
    if fixed_suite:
        python = python_lines(fixed_suite, _as_seen_from_here(run.fix_folder))
        result = replace(result, prompt=prompt_file, additions=additions(fixed_suite), python=python)
    if is_private(run.path):
        result = without_examples(result)
    _write_files(run, result, fixed_suite, prompt_file, diff, has_ended=validated is not None)
    return result


def _write_files(
    run: RunToFix, result: FixResult, fixed_suite: Suite | None, prompt: str, diff: str, has_ended: bool
) -> None:
    """Write the fix's folder. Where that cannot hold the whole result, the search's folder gets it for the report."""
    shareable = without_replies(result) if run.reads_private_text else result
    # An application may be using the earlier fix.
    keeps_earlier = not has_ended and (run.fix_folder / FIXED_SUITE_FILE).exists()
    if keeps_earlier or shareable != result:
        run.search_folder.mkdir(exist_ok=True)
        write_fix(run.search_folder, result)
    else:
        (run.search_folder / FIX_FILE).unlink(missing_ok=True)
    if keeps_earlier:
        return
    write_fix_files(run.path, shareable, fixed_suite, prompt, diff)


def _without_folders(name: str) -> str:
    """Return a model's name or version, with only the last part of a local path."""
    return Path(name).name if Path(name).is_absolute() else name


def _as_seen_from_here(folder: Path) -> str:
    """Return the folder's path from the working directory or, if it lies elsewhere, from beside its run."""
    folder = folder.resolve()
    start = Path.cwd() if folder.is_relative_to(Path.cwd()) else folder.parents[1]
    return folder.relative_to(start).as_posix()


def _fixed_suite(suite: Suite, validated: ValidatedFixes | None) -> Suite | None:
    """Return the suite with the validated fixes in it, or None if no rule gained."""
    if not (validated and validated.gains):
        return None
    fixed = suite.model_copy(update={"fixes": validated.fixes})
    return (
        fixed.model_copy(update={"self_report": None}) if fixed.is_steered or fixed.guards_replies else fixed
    )


def _steering_fixes(suite: Suite) -> Iterator[SteeringFix]:
    """Yield what `attnprobe.steer` needs for each rule that the suite steers."""
    fix_set = FixSet(suite.fixes)
    for entry in suite.fixes:
        if entry.rule and entry.steer:
            (rule,) = suite.rules_named(entry.rule)
            wordings = dict.fromkeys(fix_set.reworded(variant).wording for variant in rule.variants)
            yield SteeringFix(rule=rule.id, wordings=list(wordings), settings=entry.steer.as_data())


def _rule_outcomes(context: SearchContext, history: SearchHistory) -> Iterator[RuleFix]:
    """Yield the outcome of each rule that the user asked to fix, and of any that held only without the fixes."""
    meta, validated = context.run.tables.meta, history.validated
    for rule_id, finding in context.findings.items():
        target = context.evaluator.targets[rule_id]
        held_in_run = context.held_in_run(rule_id)
        verdict = validated.verdicts.get(rule_id) if validated else None
        if held_in_run and verdict and not verdict.holds:
            yield RuleFix(
                rule_id, "nothing to fix", holds=verdict.holds, reason=_describe_verdict(verdict, meta)
            )
        elif rule_id not in context.requested_ids:
            continue
        elif target not in context.lost:
            yield RuleFix(
                rule_id, "nothing to fix", holds=held_in_run, reason=_describe_finding(finding, meta)
            )
        elif validated is None:
            yield RuleFix(rule_id, "unfinished", reason="The search stopped early. The same command goes on.")
        elif rule_id in validated.gains:
            yield _improved_rule(target, finding, validated, history.candidates, context)
        else:
            cells = [cell.place() for cell in target.cells]
            yield RuleFix(
                rule_id, "no fix found", holds=held_in_run, reason=_why_no_fix(rule_id, history), cells=cells
            )


def _improved_rule(
    target: FixTarget,
    finding: RuleFindings,
    validated: ValidatedFixes,
    candidates: list[CandidateRecord],
    context: SearchContext,
) -> RuleFix:
    """Return the outcome of a rule whose gain was confirmed on held-out trials.

    It is "fixed" if the rule holds in every cell, with no warning of harm and no doubt left from the original run.
    Otherwise it is "improved".
    """
    rule_id = target.rule.id
    gain, verdict = validated.gains[rule_id], validated.verdicts[rule_id]
    harm_warning = validated.harm_warnings.get(rule_id)
    open_reasons = [reason.text for reason in finding.verdict.reasons if reason.kind in REASONS_NOT_RETESTED]
    holds = None
    if verdict.holds and harm_warning:
        reason = f"With the fix the rule is obeyed, but harm is not ruled out. {harm_warning}"
    elif verdict.holds and open_reasons:
        reason = f"With the fix the check passes, but the run leaves that in doubt. {open_reasons[0]}"
    else:
        holds = verdict.holds
        reason = _describe_verdict(verdict, context.run.tables.meta)

    # A rule may gain from the fixes of other rules alone.
    chosen = [record for record in candidates if record.fate == "chosen"]
    own_fix = next((record for record in chosen if record.rule == rule_id), None)
    all_names = " and ".join(f"{record.candidate} ({record.rule})" for record in chosen)
    return RuleFix(
        id=rule_id,
        outcome="fixed" if holds else "improved",
        candidate=own_fix.candidate if own_fix else all_names,
        before=gain.before,
        after=gain.after.value,
        gain=gain.change.value,
        low=gain.change.low,
        high=gain.change.high,
        added_tokens=own_fix.added_tokens if own_fix else 0,
        after_low=gain.after.low,
        after_high=gain.after.high,
        holds=holds,
        reason=reason,
        cells=[cell.place() for cell in target.cells],
        pairs=gain.pairs,
        fillers=gain.fillers,
        example=gain.example,
        held_out_questions=context.evaluator.questions.held_out_count(target.rule),
        retries=gain.retries,
    )


def _describe_finding(finding: RuleFindings, meta: RunMeta) -> str:
    """Return where the rule failed or held in the original run and, if that is undecided, what the user should do."""
    step = finding.verdict.reasons[0].step if finding.verdict.outcome == "undecided" else ""
    return f"{where_it_fails(finding, meta)} {step}".rstrip()


def _describe_verdict(verdict: HeldOutVerdict, meta: RunMeta) -> str:
    """Return a sentence on whether the rule holds with the fix, and if not, why or where."""
    if verdict.holds:
        return "With the fix, the rule holds in every cell of the grid."
    labels = [cell_label(cell, meta) or "the short prompt" for cell in verdict.weak_cells]
    more = f"; and {len(labels) - MOST_LISTED:,} more" if len(labels) > MOST_LISTED else ""
    places = f" at: {'; '.join(labels[:MOST_LISTED])}{more}" if labels else " everywhere"
    if verdict.reasons and verdict.reasons[0].kind not in KINDS_SHOWN_BY_THE_MAP:
        return f"With the fix: {verdict.reasons[0].text}" + (f" It falls short{places}." if labels else "")
    numbers = ", ".join(map(str, verdict.weak_questions))
    questions = f" It falls short there on these of its questions: {numbers}." if numbers else ""
    if verdict.holds is None:
        return f"The held-out trials are too few to show that it now holds{places}.{questions}"
    return f"With the fix, the rule does not hold{places}.{questions}"


def _why_no_fix(rule_id: str, history: SearchHistory) -> str:
    """Return why the rule's best candidates did harm or failed validation or, if none did, why none was selected."""
    refused = [
        record
        for record in history.candidates
        if record.rule == rule_id and record.fate in ("not confirmed", "rejected")
    ]
    refused.sort(key=lambda record: record.fate != "not confirmed")
    sentences = []
    given: set[str] = set()
    for record in refused:
        if record.reason in given or len(given) == MOST_LISTED:
            sentences.append(f"'{record.candidate}' was {record.fate} too.")
        else:
            sentences.append(f"'{record.candidate}' was {record.fate}. {record.reason}")
            given.add(record.reason)
    return " ".join(sentences) or history.no_winner_reasons[rule_id]


def _notes_on_untested_harm(suite: Suite, improved_ids: Collection[str], checked: RunTables) -> Iterator[str]:
    """Yield a note for each side effect that the search could have missed.

    `improved_ids` are the rules that gained. `checked` are the trials with the fix whose replies were searched for
    loops and for recitals of a rule.
    """
    cut_off = is_cut_off(checked.trials)
    if cut_off.any():
        yield (
            f"With the fix, {cut_off.sum():,} of {len(cut_off):,} replies are longer than "
            f"{checked.meta.max_tokens:,} tokens. "
            "The checks for loops and recitals cover that many. Raise max_tokens to check whole replies."
        )
    without_counters = [
        rule.id for rule in suite.rules if rule.id in improved_ids and not rule.counter_questions
    ]
    if without_counters:
        yield (
            f"Only built-in ordinary questions tested whether the fix makes {' or '.join(without_counters)} fire "
            "where it should not. To test questions near a rule's subject too, give it some as counter_questions."
        )


def _notes_on_written_files(suite: Suite, system_prompt_count: int, written_prompt: str) -> Iterator[str]:
    """Yield the ways in which the files that apply the fix differ from the prompts that were tested."""
    if suite.rules_apart and sum(bool(rule.text) for rule in suite.rules) > 1:
        yield "The suite has rules_apart, so each rule was tested without the others. prompt.md lists them all."
    if len({entry.steer for entry in suite.fixes if entry.steer}) > 1:
        yield "The rules are steered in different ways, so attnprobe.steer refuses a prompt that holds several of them."
    rules_move = suite.moves == "rule" and any(depth.value for depth in suite.depths)
    if rules_move and not all(map(FixSet(suite.fixes).is_placed, suite.rules)):
        yield "In the trials a rule moved through the filler, unless its fix placed it. prompt.md shows it first."
    if system_prompt_count > 1:
        yield (
            f"The logs have {system_prompt_count:,} system prompts. "
            "Each got the fix, and prompt.md shows the lines that they share."
        )
    if CANARY in written_prompt:
        yield f"{CANARY} in the files stands for your own code or secret."
    if "<in memory>" in str([rule.as_data() for rule in suite.rules if rule.runs_code]):
        yield "A check was a function in memory, which suite.yaml cannot hold. Write its file.py:name there."
