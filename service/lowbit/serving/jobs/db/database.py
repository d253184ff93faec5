"""Blocking connections and transactions, which hide the differences between SQLite and PostgreSQL."""

import contextlib
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from lowbit.errors import LowbitError
from lowbit.serving.errors import NotReadyError, StorageError
from lowbit.serving.jobs.db import schema
from lowbit.serving.jobs.db.traces import prepare_traces
from lowbit.serving.storage.files import storing

_SCHEMA_LOCK = int.from_bytes(b"lowbit")
_OLDEST_SQLITE = (3, 35)  # for RETURNING
_SPARE_DISK_BYTES = 256 << 10  # for leases and failures, once nothing larger fits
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
_POSTGRES_TOO_LARGE = ("53100", "53200", "54000")  # for its disk, its memory, or a limit of its own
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
                prepare_traces(connection)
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

    def check_disk(self, size_bytes: int) -> None:
        """Raises unless SQLite has room for this much more, twice: it writes its log first.

        Data that fits in the log alone would be accepted, and then leave no room for any other write.
        """
        if self._file is None or not size_bytes:
            return
        needed = 2 * size_bytes + _SPARE_DISK_BYTES
        with storing("a job"):
            log = self._file.with_name(f"{self._file.name}-wal")
            log_bytes = log.stat().st_size if log.exists() else 0
            if shutil.disk_usage(self._file.parent).free >= needed + log_bytes:
                return
            self.empty_log()
            if (free := shutil.disk_usage(self._file.parent).free) < needed:
                raise StorageError(
                    f"Storing {size_bytes} bytes needs {needed} free in the data folder, which has {free};"
                    " make room there."
                )

    def empty_log(self) -> None:
        """Gives back the space of SQLite's log, which keeps the size of even a failed write."""
        if self._file:
            with contextlib.suppress(StorageError), self._write_turn, self.reading() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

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
        if getattr(error.orig, "sqlstate", None) in _POSTGRES_TOO_LARGE:
            return StorageError(f"The job database has no room ({cause}); make room there.")
        return NotReadyError(f"Cannot use the job database ({cause}); retry shortly, or check --jobs-db.")


def _sqlite(path: Path) -> sql.Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise NotReadyError(
            f"Jobs need SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this Python has"
            f" {sqlite3.sqlite_version}; use a Python with a newer one, or PostgreSQL with --jobs-db."
        )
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
