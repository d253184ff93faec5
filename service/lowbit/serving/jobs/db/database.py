"""Blocking connections and transactions, which hide the differences between SQLite and PostgreSQL."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from lowbit.errors import LowbitError
from lowbit.serving.errors import NotReadyError, StorageError
from lowbit.serving.jobs.db import schema

_SCHEMA_LOCK = int.from_bytes(b"lowbit")
_SQLITE_BUSY_SECONDS = 30
_SQLITE_PRAGMAS = (
    "auto_vacuum = FULL",
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    f"journal_size_limit = {8 << 20}",
)
# Unless the URL says otherwise. Without them, a host that has vanished holds a thread for many minutes.
_POSTGRES_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "20000"}
_POSTGRES_CLOCK = sql.text("SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)")


class Database:
    def __init__(self, place: Path | str) -> None:
        """``place`` is SQLite's file, or PostgreSQL's URL."""
        self._file = place if isinstance(place, Path) else None
        self._engine = _sqlite(place) if isinstance(place, Path) else _postgres(place)
        # SQLite has one writer, and makes the others poll for their turn.
        self._write_turn = threading.Lock() if self._file else contextlib.nullcontext()
        try:
            with self.writing() as connection:
                if not self._file:
                    connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
                schema.prepare(connection)
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except sql.exc.IntegrityError:
            raise
        except sql.exc.DBAPIError as error:
            raise self._explain(error) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        """A write transaction. Its changes are on disk when the block ends."""
        with self._write_turn, self.reading() as connection:
            if self._file:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:  # or a replica that froze here would keep its rows locked for good
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '20s'")
            yield connection
            connection.commit()

    def now(self, connection: sql.Connection) -> float:
        """The database's time, so that the replicas' own clocks need not agree."""
        return time.time() if self._file else float(connection.execute(_POSTGRES_CLOCK).scalar_one())

    def close(self) -> None:
        self._engine.dispose()

    def _explain(self, error: sql.exc.DBAPIError) -> LowbitError:
        cause = " ".join(str(error.orig).partition("\n")[0].split())
        if self._file:
            return StorageError(
                f"Cannot use {self._file.name} in the data folder ({cause}); make room, or check that file."
            )
        return NotReadyError(f"Cannot use the job database ({cause}); retry shortly, or check --jobs-db.")


def _sqlite(path: Path) -> sql.Engine:
    url = sql.URL.create("sqlite", database=str(path))
    options = {"timeout": _SQLITE_BUSY_SECONDS, "isolation_level": None}  # ``writing`` begins transactions
    engine = sql.create_engine(url, connect_args=options, hide_parameters=True)

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in _SQLITE_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgres(address: str) -> sql.Engine:
    url = sql.make_url(address)
    url = url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    return sql.create_engine(url, pool_pre_ping=True, hide_parameters=True)
