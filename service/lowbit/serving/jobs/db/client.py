"""Runs job queries in threads. It connects on first use, so a server without jobs never loads SQLAlchemy."""

import asyncio
import importlib.util
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from lowbit.errors import InvalidInputError
from lowbit.serving.settings import JobSettings

if TYPE_CHECKING:
    from lowbit.serving.jobs.db.leases import LeasingStore

_REQUEST_THREADS = 4
_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")

Result = TypeVar("Result")


class DatabaseClient:
    def __init__(self, data_dir: Path, settings: JobSettings) -> None:
        """Raises at once for a URL that can never work."""
        url = settings.jobs_db
        self._place = data_dir.absolute() / "jobs.sqlite" if url is None else _checked_url(url.strip())
        self.in_use = asyncio.Event()
        self.settings = settings
        self._opened: LeasingStore | None = None
        self._opening = threading.Lock()
        self._request_threads = ThreadPoolExecutor(_REQUEST_THREADS, "lowbit-jobs")
        self._runner_thread = ThreadPoolExecutor(1, "lowbit-leases")  # a lease never waits behind requests

    @property
    def exists(self) -> bool:
        return self._opened is not None or isinstance(self._place, str) or self._place.exists()

    async def store(self, use: Callable[["LeasingStore"], Result]) -> Result:
        self.in_use.set()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._request_threads, lambda: use(self._open()))

    async def leases(self, use: Callable[["LeasingStore"], Result]) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._runner_thread, lambda: use(self._open()))

    def close(self) -> None:
        for threads in (self._request_threads, self._runner_thread):
            threads.shutdown(wait=False, cancel_futures=True)
        if self._opened is not None:
            self._opened.database.close()

    def _open(self) -> "LeasingStore":
        with self._opening:
            if self._opened is None:
                from lowbit.serving.jobs.db.database import Database
                from lowbit.serving.jobs.db.leases import LeasingStore

                self._opened = LeasingStore(Database(self._place), self.settings)
            return self._opened


def _checked_url(url: str) -> str:
    """Checks a PostgreSQL URL. No message quotes it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        usable = url.partition("://")[0] in _SCHEMES and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "://" not in url or parts.netloc.count("@") > 1:
        raise InvalidInputError(
            "--jobs-db is not a PostgreSQL URL; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE with"
            " special characters percent-encoded, or leave it out for SQLite."
        )
    if importlib.util.find_spec("psycopg") is None:
        raise InvalidInputError(
            "--jobs-db needs the driver psycopg; install lowbit with its postgres extra, as in"
            " `pip install '.[postgres]'`."
        )
    return url
