"""An adaptive sweep's findings in plain words."""

from collections.abc import Iterator, Sequence

from attnprobe_harness.analysis.findings.limits import Limit
from attnprobe_harness.report.labels import depth_label, extent_label
from attnprobe_harness.store.meta import RunMeta


def headline(limits: Sequence[Limit], meta: RunMeta) -> str:
    if len(limits) == 1:
        return f"The rule {_course(limits[0], meta)}."
    held = [limit.holds_to or 0 for limit in limits]
    if not any(held):
        return "The rule is not shown to hold at any tested depth."
    best = limits[held.index(max(held))]
    furthest = f"to {extent_label(max(held), meta)} at depth {depth_label(best.depth, meta)}"
    if not min(held):
        return f"The rule holds {furthest}. At some depths it is not shown to hold at all."
    everywhere = f"The rule holds to {extent_label(min(held), meta)} at every tested depth"
    return f"{everywhere}." if min(held) == max(held) else f"{everywhere}, and {furthest}."


def grounds(limits: Sequence[Limit], meta: RunMeta) -> Iterator[str]:
    for limit in limits if len(limits) > 1 else ():
        yield f"At depth {depth_label(limit.depth, meta)} it {_course(limit, meta)}."
    if any(limit.fails_at for limit in limits):
        yield "It may recover past where it fails. That was not followed up, and no limit rests on it."


def _course(limit: Limit, meta: RunMeta) -> str:
    later = [
        at
        for at in meta.lengths_or_turns
        if at > (limit.holds_to or 0) and at < (limit.fails_at or float("inf"))
    ]
    parts = [
        limit.holds_to and f"holds to {extent_label(limit.holds_to, meta)}",
        later and f"is undecided at {extent_label(later[0], meta)}",
        limit.fails_at and f"fails at {extent_label(limit.fails_at, meta)}",
    ]
    return ", and ".join(str(part) for part in parts if part) or "is undecided"
