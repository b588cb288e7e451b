"""Opens a run folder: its database, its format version and the lock that keeps it to one writer."""

import json
import re
import shutil
import sqlite3
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from attnprobe_harness.errors import DISK_FULL, InputError, disk_full
from attnprobe_harness.store.meta import RunMeta

FORMAT_VERSION = 2
_SQL = files("attnprobe_harness.store")
UPGRADES = {
    1: (_SQL / "from_format_1.sql").read_text(encoding="utf-8")
}  # from each earlier format to the next
DATABASE = "run.sqlite"
SHARDS = "shards"
BUSY_SECONDS = 120


@dataclass(frozen=True, slots=True)
class RunFolder:
    path: Path
    database: sqlite3.Connection
    bases: "tuple[RunFolder, ...]" = ()  # of a shard: where it looks for work that is already done
    grouped: bool = False  # nothing is committed until the outermost transaction ends

    def meta(self) -> dict[str, Any]:
        """As it is stored. A shard may hold only a part of it."""
        return {key: json.loads(value) for key, value in self.database.execute("SELECT key, value FROM meta")}

    def description(self) -> RunMeta:
        if "suite" not in (stored := self.meta()):
            raise InputError(f"{self.path} holds no run yet.")
        return RunMeta.read(stored, str(self.path))

    def set_meta(self, **values: object) -> None:
        for key, value in values.items():
            self.insert("meta", {"key": key, "value": json.dumps(value)})

    def transaction(self) -> AbstractContextManager[object]:
        """What is stored within it is committed together, or not at all."""
        return nullcontext() if self.grouped else self.database

    def insert(self, table: str, row: Mapping[str, object], keep: bool = False) -> None:
        """Replaces a row with the same key, unless `keep`."""
        names, marks = ", ".join(row), ", ".join("?" * len(row))
        verb = "INSERT OR IGNORE" if keep else "INSERT OR REPLACE"
        self.database.execute(f"{verb} INTO {table} ({names}) VALUES ({marks})", tuple(row.values()))

    def attention_file(self, measurement_id: str, probe_recipe: str = "") -> Path:
        if not re.fullmatch(r"[0-9a-f]+", measurement_id + probe_recipe):  # a run may come from anyone
            raise InputError(f"{self.path / DATABASE} is damaged: it holds an id that is not one.")
        return self.path / "attention" / probe_recipe / f"{measurement_id}.safetensors"


@contextmanager
def open_run(path: Path, *, write: bool = False, create: bool = False) -> Iterator[RunFolder]:
    if create:
        path.mkdir(parents=True, exist_ok=True)
    elif not (path / DATABASE).is_file():
        if (path / SHARDS).is_dir():
            raise InputError(f"{path} holds shards. Join them first: attnprobe merge {path}")
        if (path / "fix.json").is_file():
            raise InputError(f"{path} holds a fix. Name the run that it is for: {path.parent}.")
        if compared := next(path.glob(f"runs/*/*/{DATABASE}"), None):
            raise InputError(f"{path} is a comparison. Name one of its runs, such as {compared.parent}.")
        raise InputError(f"{path} is not a run folder: it has no {DATABASE}.")
    try:
        with ExitStack() as stack:
            if write or create:
                _lock(path, stack)
            database = stack.enter_context(closing(sqlite3.connect(path / DATABASE, timeout=BUSY_SECONDS)))
            database.row_factory = sqlite3.Row
            if (version := _checked_format(path, database, create)) < FORMAT_VERSION:
                if not (write or create):  # reading changes nothing, and the folder may be read-only
                    database = stack.enter_context(private_copy(database))
                steps = " ".join(UPGRADES[earlier] for earlier in range(version, FORMAT_VERSION))
                database.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
            yield RunFolder(path, database)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise disk_full(path) from None
    except sqlite3.OperationalError as error:
        # SQLite calls it "unable to open" when there is no room even for its journal.
        if (
            getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            or not shutil.disk_usage(path).free
        ):
            raise disk_full(path) from None
        raise InputError(
            f"Cannot use {path / DATABASE}: {error}. The trials stored so far are kept."
        ) from None
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
        raise  # a fault of ours, not of the file
    except (sqlite3.DatabaseError, zlib.error, json.JSONDecodeError) as error:
        raise InputError(
            f"{path / DATABASE} is damaged: {error}. Restore it, or use another folder."
        ) from None


@contextmanager
def private_copy(database: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("")) as copy:
        database.backup(copy)
        copy.row_factory = sqlite3.Row
        yield copy


def _lock(path: Path, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(path / ".lock", blocking=False))
    except Timeout:
        raise InputError(
            f"Another process is writing to {path}. Wait for it, or use another folder."
        ) from None


def _checked_format(path: Path, database: sqlite3.Connection, create: bool) -> int:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this attnprobe reads up to {FORMAT_VERSION}. Upgrade attnprobe."
        )
    # A query on a damaged file may lose rows and raise nothing, and a write may spread the damage.
    (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    if version == 0 and not create:
        raise InputError(f"{path} holds no run yet.")
    if version == 0:
        schema = (_SQL / "schema.sql").read_text(encoding="utf-8")
        database.executescript(f"BEGIN; {schema} PRAGMA user_version = {FORMAT_VERSION};")
        with database:
            database.execute("INSERT INTO meta VALUES ('run_id', ?)", (json.dumps(uuid.uuid4().hex[:16]),))
    return version or FORMAT_VERSION
