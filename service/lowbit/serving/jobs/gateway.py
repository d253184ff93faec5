"""The event loop's way to the store, which opens on first use, since SQLAlchemy takes much memory."""

import asyncio
import contextlib
import importlib.util
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from lowbit.errors import InvalidInputError
from lowbit.serving.settings import Settings

if TYPE_CHECKING:
    from lowbit.serving.jobs.leases import Leases
    from lowbit.serving.jobs.store import JobStore

_REQUEST_THREADS = 4

Result = TypeVar("Result")


class Gateway:
    def __init__(self, settings: Settings) -> None:
        """Raises at once for a URL that can never work."""
        if settings.jobs_db is not None:
            _check_url(settings.jobs_db.strip())
        self.in_use = asyncio.Event()
        self._settings = settings
        self._file = settings.data_dir.absolute() / "jobs.sqlite"
        self._opened: tuple[JobStore, Leases] | None = None
        self._opening = threading.Lock()
        self._request_threads = ThreadPoolExecutor(_REQUEST_THREADS, "lowbit-jobs")
        self._runner_thread = ThreadPoolExecutor(1, "lowbit-leases")  # a lease never waits behind requests

    @property
    def exists(self) -> bool:
        return self._opened is not None or self._settings.jobs_db is not None or self._file.exists()

    def may_hold_jobs(self) -> bool:
        """Blocks, but needs no SQLAlchemy."""
        if self._settings.jobs_db is not None or not self._file.exists():
            return self.exists
        import sqlite3

        try:
            with contextlib.closing(sqlite3.connect(self._file)) as connection:
                return connection.execute("SELECT 1 FROM lowbit_jobs LIMIT 1").fetchone() is not None
        except sqlite3.Error:
            return True  # opening the store says what is wrong

    async def store(self, use: Callable[["JobStore"], Result]) -> Result:
        self.in_use.set()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._request_threads, lambda: use(self._open()[0]))

    async def leases(self, use: Callable[["Leases"], Result]) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._runner_thread, lambda: use(self._open()[1]))

    def close(self) -> None:
        for threads in (self._request_threads, self._runner_thread):
            threads.shutdown(wait=False, cancel_futures=True)
        if self._opened is not None:
            self._opened[0].database.close()

    def _open(self) -> tuple["JobStore", "Leases"]:
        with self._opening:
            if self._opened is None:
                from lowbit.serving.jobs.database import Database
                from lowbit.serving.jobs.leases import Leases
                from lowbit.serving.jobs.store import JobStore

                url = self._settings.jobs_db
                store = JobStore(Database(self._file if url is None else url.strip()), self._settings)
                self._opened = store, Leases(store, self._settings)
            return self._opened


def _check_url(url: str) -> None:
    """No message quotes the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        usable = (
            url.partition("://")[0] in ("postgresql", "postgres", "postgresql+psycopg") and parts.port != 0
        )
    except ValueError:
        usable = False
    if not usable or "://" not in url or parts.netloc.count("@") > 1:
        raise InvalidInputError(
            "--jobs-db is not a PostgreSQL URL; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE with"
            " special characters percent-encoded, or leave it out for SQLite."
        )
    if importlib.util.find_spec("psycopg") is None:
        raise InvalidInputError("--jobs-db needs the driver psycopg; install lowbit with its postgres extra.")
