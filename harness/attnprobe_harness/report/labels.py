"""How numbers and runs are named to a reader."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from attnprobe_harness.hashing import digest
from attnprobe_harness.trials.cell import MOST_SINGLE_TURNS, SINGLE_TURNS, Cell, length_label

if TYPE_CHECKING:
    from attnprobe_harness.stats.intervals import Interval
    from attnprobe_harness.store.meta import RunMeta

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CARRIERS = {
    "system": "the system message",
    "user": "the user message",
    "history": "an earlier turn",
    "tool": "a tool result",
}


def printable(text: object) -> str:
    """Shows the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def depth_label(depth: float | None, meta: "RunMeta") -> str:
    if depth is None:
        return "in place"
    return f"{depth * 100:.4g}%" if meta.depth_unit == "share" else f"{depth:,.0f}"


def absent_label(meta: "RunMeta") -> str:
    return "no payload" if meta.suite.moves == "payload" else "no rule"


def depth_axis(meta: "RunMeta") -> str:
    moves = meta.suite.moves
    unit = "share of the filler before it" if meta.depth_unit == "share" else "token offset"
    return "" if moves == "none" else f"Depth of the {moves} ({unit})"


def extent_label(extent: int, meta: "RunMeta") -> str:
    return f"{length_label(extent)} tokens" if meta.lengths else f"turn {extent:,}"


def row_label(extent: int, meta: "RunMeta") -> str:
    """Beside the name of its unit. A band of turns has both its ends."""
    if meta.lengths or meta.replayed is None:
        return length_label(extent)
    following = min((turn for turn in meta.turns if turn > extent), default=meta.replayed["last_turn"] + 1)
    banded = (
        meta.suite.turns == "all" and meta.replayed["last_turn"] > MOST_SINGLE_TURNS and extent > SINGLE_TURNS
    )
    return f"{extent:,}–{following - 1:,}" if banded and following - 1 > extent else f"{extent:,}"


def reference_label(meta: "RunMeta") -> str:
    return "turn 1" if meta.replayed else "no filler"


def rate_label(share: float) -> str:
    """0% and 100% are kept for none and all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def rate_interval(rate: "Interval") -> str:
    return f"{rate_label(rate.value)} ({rate_bounds(rate)})"


def rate_bounds(rate: "Interval") -> str:
    return f"{(rate.low or 0) * 100:.0f}–{rate.high:.0%}"


def score_interval(score: "Interval") -> str:
    return f"{score.value:z.2f} ({score.low:z.2f} to {score.high:z.2f})"


def points_interval(change: "Interval") -> str:
    return f"{change.value * 100:+z.0f}{change.bounds_in_points()}"


def place_label(cell: Cell, meta: "RunMeta") -> str:
    return cell.label(lambda depth: depth_label(depth, meta))


def mass_label(mass: float) -> str:
    return f"{float(f'{mass * 100:.2g}'):g}%"


def money(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.2g}"


def engine_label(provenance: Mapping[str, str]) -> str:
    return ", ".join(provenance[key] for key in ("server", "device", "dtype") if key in provenance)


def run_line(meta: "RunMeta") -> str:
    suite = meta.suite
    source = "built-in " if suite.conversations and suite.conversations.builtin else ""
    parts = [
        meta.model_version,
        meta.provenance.get("dtype"),
        meta.entry.backend == "vllm" and "vLLM",
        meta.probe and meta.entry.backend != "transformers" and "attention: rerun in transformers",
        meta.replayed and f"{source}conversations: {len(meta.fillers):,}",
        not meta.replayed and f"{suite.filler.source} filler in {_CARRIERS[meta.role]}",
        not meta.replayed and f"repeats: {suite.repeats}",
        not (meta.template_counted or meta.entry.logged) and f"contents counted in {meta.tokenizer}",
        meta.scorer == "self" and "verdicts: the model's own report",
        meta.scorer == "judge" and meta.judge and f"verdicts: {meta.judge['model_version']}",
    ]
    return " · ".join(str(part) for part in parts if part)


def file_stem(name: str) -> str:
    """Distinct for distinct names, also on a disk that ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,79}", name):
        return name
    return f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:60].strip('-') or 'x'}-{digest(name)[:6]}"
