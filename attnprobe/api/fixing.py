"""Wires `fix` together: the run, its model, the user's own candidates, and the files that it ends with."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from attnprobe.api.catalog import find_suite
from attnprobe.api.progress import show_progress
from attnprobe.api.targets import PathLike, find_run_target, find_target, isolate_if_hooked
from attnprobe_harness.analysis.findings.rule import run_findings
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.checks.plain_text import plain
from attnprobe_harness.config.suite import Suite, SuiteSource
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.explain.explanation import explanations
from attnprobe_harness.files import atomic_write
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.result import FIX_FOLDER, FixResult, Steered
from attnprobe_harness.fixes.search.aims import Effort, FixTarget, Sides, aim_at
from attnprobe_harness.fixes.search.bench import Bench
from attnprobe_harness.fixes.search.candidates import Candidate, file_candidate
from attnprobe_harness.fixes.search.files import prompt_diff, set_aside, write_fix_files
from attnprobe_harness.fixes.search.limits import unlike_the_trials, untested
from attnprobe_harness.fixes.search.reworded import new_wording
from attnprobe_harness.fixes.search.rewriting import RewordingPlanner
from attnprobe_harness.fixes.search.search import Options, Search
from attnprobe_harness.fixes.search.soundness import Soundness, secrets_of
from attnprobe_harness.fixes.search.survey import survey
from attnprobe_harness.fixes.search.trying import Trying
from attnprobe_harness.parsing.base import read_text
from attnprobe_harness.parsing.yaml_file import validate
from attnprobe_harness.prompts.whole_prompt import CONTEXT_MARK, dropped_rule, whole_system_prompt
from attnprobe_harness.report.redaction import is_private, without_examples, without_text
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.folder import RunFolder, open_run
from attnprobe_harness.store.tables import RunTables, read_tables, sweep_hash
from attnprobe_harness.store.verdicts import trusted_scorer
from attnprobe_harness.trials.arms.core import RECALL, SWEEP

ANSWERS = "rewordings.json"  # what the user said to each, so that a resumed search does not ask again
Approver = Callable[[str, str], bool | None]  # is given a rule's id and a rewording. None is no answer


@dataclass(frozen=True, slots=True)
class FixRequest:
    rules: str | Sequence[str] | None = None
    files: Sequence[PathLike] = ()
    steer: bool = False
    model: Any = None
    rewriter: Any = None
    approve: Approver | None = None
    judge: Any = None
    suite: SuiteSource | None = None
    models: PathLike | None = None
    effort: Effort = field(default_factory=Effort)


def fix_folder(
    folder: Path, request: FixRequest, budget: Budget, announce: Callable[[str], None], visible: bool = True
) -> FixResult:
    """Raises RunStopped, after writing down what was tried so far."""
    out, progress, effort = folder / FIX_FOLDER, Progress(), request.effort
    with open_run(folder) as source, ExitStack() as stack:
        tables = read_tables(source)
        suite = _suite_to_fix(source, request, out)
        named, files = {rule.id for rule in suite.rules_named(request.rules)}, _own_prompts(request, suite)
        target = find_run_target(tables.meta, request.model, request.models, in_transformers=request.steer)
        judge, rewriter = (
            _judge(tables, request),
            request.rewriter and find_target(request.rewriter, request.models),
        )
        for one in filter(None, (target, judge, rewriter)):
            budget.require_price(one)
            one.check_ready()
        target.reserve_context(
            int(tables.trials["prompt_tokens"].fillna(0).to_numpy().max(initial=0)) + tables.meta.max_tokens
        )
        executor = stack.enter_context(Executor(budget, progress))
        first_new = (
            max(suite.repeats, effort.rounds[-1]) if _is_generated(suite) else len(tables.meta.fillers)
        )
        tested = _as_tested(suite, tables, first_new + effort.proof)
        bench = Bench(out, source, tested, target, judge, executor, stack)
        surveyed = survey(bench, tested, tables)
        sides = Sides.of(suite.seed, surveyed.fillers, surveyed.texts, first_new, effort)
        ((system_prompt, _),) = (systems := surveyed.system_prompts).most_common(1)
        shown = without_text(tables) if is_private(folder) else tables  # A finding's words go into fix.json.
        found = {one.rule_id: one for one in run_findings(replace(shown, tensors=None))}
        arms = {
            name: RECALL if one.placement.outcome == "not recalled" else SWEEP for name, one in found.items()
        }
        aims = {rule.id: aim_at(rule, arms[rule.id], tables, sides) for rule in suite.rules}
        soundness = Soundness(suite, "\n".join(systems), tables.trials)
        # What `explain` saw may not guide the choice where the proof uses the run's own fillers.
        explained = explanations(tables) if min(sides.proving, default=0) >= len(tables.meta.fillers) else []
        search = Search(
            *(Trying(tested, bench, sides, aims, soundness, announce), target, tables.meta, system_prompt),
            found=[*found.values()],
            named=named,
            explained={one.rule_id: one for one in explained},
        )
        tried = [_own_candidate(name, text, suite, systems, search.lost) for name, text in files.items()]
        if not search.lost and (files or rewriter):
            warnings.warn(
                "No rule is shown to be lost, so no other prompt or wording was tried.", stacklevel=2
            )
        try:
            approved = _approved(out, search.lost, rewriter, request.approve, executor) if rewriter else {}
            with show_progress(progress, visible):
                search.run(Options(tried, request.steer, approved))
        except RunStopped:
            _write(out, search, suite, tables, target, bench, systems)
            raise
        return _write(out, search, suite, tables, target, bench, systems)


def _suite_to_fix(source: RunFolder, request: FixRequest, out: Path) -> Suite:
    (meta := source.description()).require_grid()
    if meta.entry.logged:
        raise InputError("A fix needs a model to try it on. Replay the logs on one, and fix that run.")
    for path in (*request.files, *([request.suite] if isinstance(request.suite, str | Path) else ())):
        if Path(path).resolve().is_relative_to(out.resolve()):
            raise InputError(
                f"{path} is in {out}, whose files each fix writes anew. Copy it elsewhere first."
            )
    scorer = trusted_scorer(source, None if request.suite is None else find_suite(request.suite))
    if scorer.skipped:
        raise InputError(
            f"{min(scorer.skipped)} has a Python check, and code that a run folder names is never run. Pass --suite."
        )
    return scorer.suite


def _own_prompts(request: FixRequest, suite: Suite) -> dict[str, str]:
    texts, names = {}, [Path(path).name for path in request.files]
    for path in map(Path, request.files):
        if CONTEXT_MARK in (text := read_text(path)):
            raise InputError(
                f"{path} holds {CONTEXT_MARK}. Remove that line: the context follows the file's text."
            )
        if not text.strip():
            raise InputError(f"{path} is empty. Write the whole system prompt in it.")
        validate({**suite.as_data(), "fixes": [{"system_prompt": text}]}, Suite, str(path))
        texts[path.name if names.count(path.name) == 1 else str(path)] = text
    return texts


def _own_candidate(
    name: str, text: str, suite: Suite, systems: Collection[str], lost: Sequence[FixTarget]
) -> Candidate:
    """Return the candidate for a user's file. It may reword a rule that is being fixed, and must hold all others."""
    original, mends, wordings = "\n".join(systems), FixSet(suite.fixes), dict[str, str]()
    for rule in (aim.rule for aim in lost if aim.rule.quote):
        is_kept = rule.found_in(text) or mends.worded(rule).found_in(text)
        if (
            not is_kept
            and (wording := new_wording(rule, original, text))
            and wording not in wordings.values()
        ):
            wordings[rule.id] = wording
    candidate = file_candidate(name, text, wordings)
    changed = suite.model_copy(update={"fixes": candidate.added_to(suite.fixes)})
    if dropped := dropped_rule(changed, systems):
        raise InputError(
            f"{name} leaves out the rule {dropped.id}. The file takes the place of the whole system prompt, so copy "
            "the rule into it. Only a rule that is being fixed may be reworded."
        )
    fixed = plain(whole_system_prompt(changed, original))
    for rule in suite.rules:
        if any(plain(secret).strip() not in fixed for secret in secrets_of(rule, original)) and rule.quote:
            raise InputError(
                f"{name} leaves out the text that the rule {rule.id} forbids, so no reply could leak it. "
                "Keep that text, or take the rule out of the suite."
            )
    return candidate


def _judge(tables: RunTables, request: FixRequest) -> Target | None:
    meta = tables.meta
    needed = any(rule.rubric for rule in meta.suite.rules)
    judge = request.judge or (needed and (meta.judge["name"] if meta.judge else meta.suite.judge))
    if needed and not judge:
        raise InputError("A check of this run needs a judge. Pass --judge.")
    return isolate_if_hooked(find_target(judge, request.models), uuid4().hex) if judge else None


def _is_generated(suite: Suite) -> bool:
    """Whether more repeats give new text, as they do not with a user's logs."""
    return suite.conversations is None or suite.conversations.builtin


def _as_tested(suite: Suite, tables: RunTables, repeats: int) -> Suite:
    """With the repeats for a proof, and nothing that a fix is not judged by."""
    changes: dict[str, Any] = {"self_report": None, "reminder": False, "controls": True}
    changes |= {"ordinary_questions": False}  # The bench asks them in a suite of their own.
    changes |= {"lengths": tuple(tables.meta.lengths)} if suite.lengths else {}
    return suite.model_copy(update=changes | ({"repeats": repeats} if _is_generated(suite) else {}))


def _approved(
    out: Path, lost: Sequence[FixTarget], rewriter: Target, approve: Approver | None, executor: Executor
) -> dict[str, list[str]]:
    with open_run(out / "runs" / "rewriter", create=True) as run:
        offered = {}
        for aim in lost:
            planner = RewordingPlanner(run, aim.rule, rewriter)
            executor.run(planner)
            offered[aim.rule.id] = planner.rewordings()
    answers = json.loads(read_text(out / ANSWERS)) if (out / ANSWERS).is_file() else {}
    for name, texts in offered.items():
        if not texts:
            warnings.warn(f"{rewriter.name} gave no usable rewording of {name}.", stacklevel=2)
        for text in (text for text in texts if text not in answers.setdefault(name, {})):
            if (answer := approve(name, text) if approve else None) is None:
                warnings.warn(
                    f"This rewording of {name} was not approved, so it is not tried: {text}", stacklevel=2
                )
                continue
            answers[name][text] = bool(answer)
            with atomic_write(out / ANSWERS) as file:
                file.write(json.dumps(answers, indent=1).encode())
    return {name: [text for text in texts if answers[name].get(text)] for name, texts in offered.items()}


def _write(
    out: Path,
    search: Search,
    suite: Suite,
    tables: RunTables,
    target: Target,
    bench: Bench,
    systems: Counter[str],
) -> FixResult:
    proof = search.proof
    fixed = suite.model_copy(update={"fixes": proof.fixes}) if proof and proof.gains else None
    original = _shown_prompt(fixed or suite, systems)
    if fixed and fixed.is_steered:
        fixed = fixed.model_copy(update={"self_report": None})
    before, after = (whole_system_prompt(one, original) for one in (suite, fixed or suite))
    diff = prompt_diff(before, after)
    effects, notes = proof.side_effects if proof else [], list[str]()
    if proof and fixed:
        notes += untested(fixed, proof.gains, bench.longest_replies(proof.fixes))
        notes += unlike_the_trials(fixed, len(systems), after)
    if failed := bench.failed_requests():
        notes.append(
            f"{failed:,} requests failed, and count against the fix. The same command asks them again."
        )
    fixes = [fix.as_data() for fix in fixed.fixes] if fixed else []
    if tables.fix and tables.fix.fixes not in ([], fixes):
        moved = set_aside(out)
        warnings.warn(
            f"This result takes the place of an earlier fix, whose files are now in {moved}.", stacklevel=2
        )
    sides = {"before": suite, "after": fixed} if fixed else {}
    result = FixResult(
        rules=[*search.outcomes()],
        candidates=search.tried,
        side_effects=effects,
        fixes=fixes,
        steering=[*_steering(fixed)] if fixed else [],
        prompt_diff=diff,
        notes=notes,
        complete=proof is not None and not failed,
        model=target.entry.model,
        model_version=target.version,
        sweep=sweep_hash(tables.trials),
        runs={side: bench.name("prove", own.fixes) for side, own in sides.items()},
    )
    if is_private(out.parent):
        result = without_examples(result)
    write_fix_files(out, result, fixed, after, diff)
    return result


def _shown_prompt(suite: Suite, systems: Counter[str]) -> str:
    """Return the system prompt that holds the most fixed rules, then the most rules, and then is the commonest."""
    fixed = {fix.rule for fix in suite.fixes}

    def rank(system: str) -> tuple[int, int, int]:
        held = {rule.id for rule in suite.rules if rule.quote and rule.found_in(system)}
        return len(held & fixed), len(held), systems[system]

    return max(systems, key=rank)


def _steering(suite: Suite) -> Iterator[Steered]:
    mends = FixSet(suite.fixes)
    for fix in suite.fixes:
        if fix.rule and fix.steer:
            (rule,) = suite.rules_named(fix.rule)
            wordings = dict.fromkeys(mends.worded(variant).wording for variant in rule.variants)
            yield Steered(rule.id, [*wordings], fix.steer.as_data())
