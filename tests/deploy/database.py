"""A job database as the chart's own: port 5432, and the user and database lowbit."""

import contextlib
import tempfile
from pathlib import Path

import psycopg

from postgres.conftest import Postgres


@contextlib.contextmanager
def database():
    """Yields its URL. The port is fixed, so use this inside ``only_loopback``."""
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        server.port = 5432
        server.start()
        try:
            with psycopg.connect(server.url("postgres"), autocommit=True) as connection:
                connection.execute("CREATE DATABASE lowbit")
            yield server.url("lowbit")
        finally:
            server.stop()
