"""What `fix` tried and checked, in the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from attnprobe_harness.fixes.result import FixResult, RuleFix, Tried
from attnprobe_harness.report.labels import printable
from attnprobe_harness.report.terminal.tables import column_table, line, note
from attnprobe_harness.report.words import fix_text
from attnprobe_harness.store.meta import RunMeta


def fix_evidence(rule: RuleFix, result: FixResult, meta: RunMeta) -> Iterator[RenderableType]:
    if tried := [one for one in result.candidates if one.rule == rule.id]:
        yield from (column_table(_columns(tried), prose="candidate"), "")
        for one in tried:
            if one.fate not in ("dropped", "same prompts") and one.reason and one.reason not in rule.reason:
                yield line(f"{one.candidate}: {one.reason}")
    yield line(
        " ".join([f"Outcome: {rule.outcome}.", *(fix_text.evidence(rule, result, meta) or [rule.reason])])
    )


def side_effects_table(result: FixResult) -> Iterator[RenderableType]:
    if result.side_effects:
        columns = {name: [*map(printable, own)] for name, own in fix_text.side_effects_table(result).items()}
        yield from (line("With the fix, these were checked too, on the fresh trials:"), "")
        yield from (column_table(columns, prose=next(iter(columns))), "")
    yield from map(note, result.notes)


def _columns(tried: list[Tried]) -> dict[str, list[str]]:
    return {
        "candidate": [printable(one.candidate) for one in tried],
        "without → with": [fix_text.tried_label(one) for one in tried],
        "trials": [f"{one.trials:,}" for one in tried],
        "added tokens": [f"{one.added_tokens:,}" for one in tried],
        "result": [one.fate for one in tried],
    }
