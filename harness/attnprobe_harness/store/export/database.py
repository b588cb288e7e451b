"""Upserts a run's trials into one table of a team's PostgreSQL or SQLite database."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.schema import CreateColumn

from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.store.tables import COLUMNS, FLAG, INTEGER, REAL, TEXT, RunTables

TABLE = "attnprobe_trials"
KEY = ("run_id", "trial_id")
BATCH = 2000
CONNECT_SECONDS, BUSY_SECONDS = 15, 120
POSTGRES = "postgresql+psycopg"
DRIVERS = {"sqlite": "sqlite", "postgres": POSTGRES, "postgresql": POSTGRES}
TYPES = {TEXT: sql.Text, INTEGER: sql.BigInteger, REAL: sql.Double, FLAG: sql.Boolean}


def export_to_database(tables: RunTables, address: str) -> str:
    """All of the trials or none. Returns the address with no secret in it."""
    url = _parse(address)
    shown = url.set(query={}).render_as_string(hide_password=True)
    embedded = url.drivername == "sqlite"
    patience = {"timeout": BUSY_SECONDS} if embedded else {"connect_timeout": CONNECT_SECONDS}
    try:
        engine = sql.create_engine(url, connect_args=patience, poolclass=sql.NullPool)
    except ImportError:
        raise InputError("PostgreSQL needs a driver: pip install 'psycopg[binary]'") from None
    try:
        with engine.begin() as connection:
            # Two exports at once would both try to create the table.
            lock = "BEGIN IMMEDIATE" if embedded else f"SELECT pg_advisory_xact_lock(hashtext('{TABLE}'))"
            connection.exec_driver_sql(lock)
            insert = (sqlite if embedded else postgresql).insert(_ensure_table(connection))
            changed = {column.name: column for column in insert.excluded if column.name not in KEY}
            upsert = insert.on_conflict_do_update(index_elements=KEY, set_=changed)
            for rows in _batches(tables):
                connection.execute(upsert, rows)
    except DBAPIError as error:
        raise InputError(f"Nothing was written to {shown}: {first_line(error.orig or error)}") from None
    return shown


def _parse(address: str) -> sql.URL:
    try:
        url = sql.make_url(address.strip())
        driver = DRIVERS[url.get_backend_name().lower()]
    except (ArgumentError, KeyError, ValueError):
        raise InputError("--db takes postgresql://USER@HOST/DATABASE or sqlite:///FILE.") from None
    if "@" in (url.host or ""):  # the host would hold the end of the password, and an error would print it
        raise InputError("Write an @ in --db's password as %40, or set PGPASSWORD.")
    if driver == "sqlite" and (url.host or url.database in (None, "", ":memory:")):
        raise InputError("Name SQLite's file after three slashes: sqlite:///FILE.")
    return url.set(drivername=driver)


def _ensure_table(connection: sql.Connection) -> sql.Table:
    types: dict[str, Any] = {name: TYPES[kind] for name, kind in COLUMNS.items()}
    types |= {"timestamp": sql.DateTime(timezone=True), "suite": sql.Text, "model": sql.Text}
    columns = [sql.Column(name, kind, primary_key=name in KEY) for name, kind in types.items()]
    table = sql.Table(TABLE, sql.MetaData(), *columns, sql.Index(f"{TABLE}_timestamp", "timestamp"))
    table.create(connection, checkfirst=True)
    # A table from an earlier version lacks the columns added since.
    present = {column["name"] for column in sql.inspect(connection).get_columns(TABLE)}
    for column in columns:
        if column.name not in present:
            connection.exec_driver_sql(f"ALTER TABLE {TABLE} ADD {CreateColumn(column).compile(connection)}")
    return table


def _batches(tables: RunTables) -> Iterator[list[dict[str, Any]]]:
    names = {"suite": tables.meta.suite.name, "model": tables.meta.model}
    for start in range(0, len(tables.trials), BATCH):
        yield [
            {str(name): _storable(value) for name, value in (row | names).items()}
            | {"timestamp": datetime.fromisoformat(row["timestamp"])}
            for row in tables.trials[start : start + BATCH].to_dict("records")
        ]


def _storable(value: Any) -> Any:
    """PostgreSQL's text cannot hold a NUL."""
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value
