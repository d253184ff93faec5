"""A PostgreSQL of the tests' own, on loopback."""

import importlib.util
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.server import wait_for

PASSWORD = "pa55/word"


def find_programs():
    """Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if found is None:
        pytest.exit(
            "These tests start a PostgreSQL server, and its program initdb is not on the PATH; install it"
            " with `apt-get install postgresql`, `brew install postgresql` or conda-forge's postgresql.",
            returncode=1,
        )
    if importlib.util.find_spec("psycopg") is None:
        pytest.exit("These tests need psycopg; install lowbit with its postgres extra.", returncode=1)
    return Path(found).resolve().parent


class Postgres:
    password = PASSWORD

    def __init__(self, folder):
        self._programs, self._folder = find_programs(), folder
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        creating = self._spawn("initdb", "-Ulowbit", "--pwfile=password", "-Ascram-sha-256", "-EUTF8", "-N")
        assert creating.wait(120) == 0, (folder / "log").read_text()

    def start(self):
        self._process = self._spawn("postgres", "-h", "127.0.0.1", "-p", str(self.port), "-k", "")
        wait_for(self._accepts, seconds=120)

    def stop(self):
        """As in a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    def url(self, database):
        return f"postgresql://lowbit:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        import psycopg

        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _spawn(self, program, *arguments):
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                [self._programs / program, "-D", "data", *arguments],
                cwd=self._folder,
                user=self._user,
                env=os.environ | {"LC_ALL": "C"},
                stdout=log,
                stderr=log,
            )

    def _accepts(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        asking = [self._programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        return subprocess.run(asking, check=False).returncode == 0


@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        server = Postgres(Path(folder))
        server.start()
        yield server
        server.stop()
