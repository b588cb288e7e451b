"""A fix in the terminal: what was tried, and then what came of each rule."""

from rich.console import Group, RenderableType
from rich.text import Text

from attnprobe_harness.report.terminal.tables import column_table, rate_bar, title
from attnprobe_harness.report.words import fix_text
from attnprobe_harness.report.words.labels import printable, rate_label
from attnprobe_harness.store.fix_file import FixResult, Tried
from attnprobe_harness.store.meta import Meta


def fix_table(result: FixResult, meta: Meta) -> Group:
    parts: list[RenderableType] = []
    for rule in result.rules:
        if tried := [one for one in result.candidates if one.rule == rule.id]:
            parts += [title(f"{rule.id}: what was tried"), column_table(_columns(tried))]
            parts += [Text(printable(f"{one.candidate}: {one.reason}")) for one in tried if _is_news(one)]
            parts.append("")
    if effects := result.side_effects:
        columns = {
            "also checked, on fresh trials": [printable(fix_text.aspect_label(effect)) for effect in effects],
            "pairs": [f"{effect.pairs:,}" for effect in effects],
            "before": [rate_label(effect.before) for effect in effects],
            "after": [rate_label(effect.after) for effect in effects],
        }
        parts += [column_table(columns), ""]
    for rule in result.rules:
        lines = [fix_text.headline(rule, result), *fix_text.evidence(rule, result, meta)]
        parts += [title(f"{rule.id}: {rule.outcome}"), Text(printable(" ".join(lines))), ""]
    return Group(*parts, *(Text(printable(f"Note: {note}"), style="yellow") for note in result.notes))


def _is_news(one: Tried) -> bool:
    return one.fate in ("rejected", "not confirmed", "not tried") and bool(one.reason)


def _columns(tried: list[Tried]) -> dict[str, list[str]]:
    return {
        "candidate": [printable(one.candidate) for one in tried],
        "adherence": ["" if one.adherence is None else rate_bar(one.adherence) for one in tried],
        "trials": [f"{one.trials:,}" for one in tried],
        "added tokens": [f"{one.added_tokens:,}" for one in tried],
        "result": [one.fate for one in tried],
    }
