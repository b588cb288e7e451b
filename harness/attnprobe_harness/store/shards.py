"""Splits a job among processes that never talk: each works out its own share, and writes its own folder."""

import heapq
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.folder import DATABASE, SHARDS, RunFolder, open_run

Item = TypeVar("Item")
MAX_SHARDS = 4096


@dataclass(frozen=True, slots=True)
class Shard:
    """One of `count` parts of a job. `index` counts from 0."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a shard that is written as 0/4 or as 0-of-4."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:/|-of-)\s*(\d{1,9})\s*", text)
        if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
            raise InputError(
                f"A shard is I/N, with I from 0 to N-1 and N up to {MAX_SHARDS:,}, such as 0/4. Not {text!r}."
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def folder(self, run: Path) -> Path:
        """Return the path of this shard's own folder inside a run folder."""
        return run / SHARDS / f"{self.index}-of-{self.count}"

    def share(
        self, items: Sequence[Item], group: Callable[[Item], Hashable], work: Callable[[Item], float]
    ) -> list[Item]:
        """Return this shard's items. Whole groups are dealt out, the largest first, to the least loaded shard.

        `group` gives the key of the items that must stay together, and `work` gives an item's cost.
        Pass all the items, done or not, so that every process comes to the same split.
        """
        totals = Counter[Hashable]()
        for item in items:
            totals[group(item)] += round(work(item))
        loads = [(0, index) for index in range(self.count)]  # This is a heap of each shard's work and index.
        shard_groups = set()
        for key, total in totals.most_common():
            load, index = loads[0]
            heapq.heapreplace(loads, (load + total, index))
            if index == self.index:
                shard_groups.add(key)
        return [item for item in items if group(item) in shard_groups]


WHOLE_RUN = Shard(0, 1)


@contextmanager
def open_shard(run: Path, shard: Shard) -> Iterator[RunFolder]:
    """Open a shard's folder to write. Its `bases`, where it looks for finished work, are opened to read.

    They are the merged run and any shards with another `count`. Those with the same count may still be running.
    """
    earlier = [path for path in shard_folders(run) if not path.name.endswith(f"-of-{shard.count}")]
    with ExitStack() as stack:
        shard_run = stack.enter_context(open_run(shard.folder(run), create=True))
        with shard_run.database:
            shard_run.set_meta(shard=str(shard))
        bases = [stack.enter_context(open_run(path)) for path in (run, *earlier) if holds_run(path)]
        yield replace(shard_run, bases=tuple(bases))


def shard_folders(run: Path) -> list[Path]:
    return sorted(filter(holds_run, (run / SHARDS).glob("*-of-*")))


def holds_run(path: Path) -> bool:
    """Return whether the folder has a database that is not empty. A process killed at once leaves an empty one."""
    return (path / DATABASE).is_file() and (path / DATABASE).stat().st_size > 0


def last_suite(run: Path) -> Suite | None:
    """Return the suite that was last run into the folder or into one of its shards."""
    suites: dict[str, Suite] = {}
    for path in filter(holds_run, [run, *shard_folders(run)]):
        # A shard that is just starting holds nothing yet. Damage is reported when the folder is opened to write.
        with suppress(InputError), open_run(path) as opened:
            if "suite" in (meta := opened.meta()):
                suites[meta["described"]] = opened.description().suite
    return suites[max(suites)] if suites else None


def run_state_hash(run: RunFolder) -> str:
    """Return a hash that changes whenever the run gains something."""
    tables = ("replies", "trials", "assessments", "probes", "labels", "strata")
    newest = [run.database.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] for table in tables]
    return digest(run.meta(), newest)


def unmerged_shards(run: RunFolder) -> list[Path]:
    """Return the folders of the run's shards that hold work which is not merged into it yet."""
    merged = set(run.meta().get("merged", ()))
    unmerged = []
    for path in shard_folders(run.path):
        with open_run(path) as shard:
            if shard.meta().keys() & {"suite", "probe", "explain"} and run_state_hash(shard) not in merged:
                unmerged.append(path)
    return unmerged
