"""Starts lowbit or a peer on loopback, checks its answers and loads it with wrk."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np

from benchmarks import wires
from benchmarks.datasets import Feeds
from benchmarks.server import LOWBIT

_HERE = Path(__file__).parent
_WIRES = {"lowbit": wires.BINARY, "KServe": wires.BINARY, "MLServer": wires.JSON, "mosec": wires.MSGPACK}
_START_SECONDS = 120


@dataclass(frozen=True)
class Peer:
    """A server in a comparison, which may be lowbit, with one choice of settings."""

    server: str
    engine: str
    model: Path
    workers: int = 1
    threads: int = 1
    batch: int = 1
    command: tuple[str, ...] = (*LOWBIT, "serve")
    """How lowbit starts, before the model and the port."""

    @property
    def name(self) -> str:
        return f"{self.server}, {self.engine}"

    @property
    def settings(self) -> str:
        return "defaults" if self.server == "lowbit" else f"{self.workers}/{self.threads}/{self.batch}"

    def variables(self, port: int) -> dict[str, str]:
        """What stock.py reads."""
        settings = {"PORT": port, "WORKERS": self.workers, "THREADS": self.threads, "BATCH": self.batch}
        return {f"PEER_{k}": str(v) for k, v in {"MODEL": self.model.absolute(), **settings}.items()}


@dataclass(frozen=True)
class Running:
    url: str
    wire: wires.Wire
    folder: Path
    client: httpx2.Client

    def infer(self, feeds: Feeds) -> np.ndarray:
        body, headers = self.wire.encode(feeds)
        reply = self.client.post(self.url + self.wire.path, content=body, headers=headers)
        return self.wire.decode(reply.raise_for_status().content, dict(reply.headers))

    def seconds_to_answer(self, feeds: Feeds) -> float:
        start = time.perf_counter()
        self.infer(feeds)
        return time.perf_counter() - start

    def requests_a_second(self, name: str, samples: Sequence[Feeds], connections: int, seconds: int) -> float:
        folder = self.folder / name
        if not folder.exists():
            folder.mkdir()
            for index, feeds in enumerate(samples):
                body, headers = self.wire.encode(feeds)
                headers |= {"host": self.url.removeprefix("http://"), "content-length": str(len(body))}
                lines = [
                    f"POST {self.wire.path} HTTP/1.1",
                    *(f"{k}: {v}" for k, v in headers.items()),
                    "",
                    "",
                ]
                (folder / str(index)).write_bytes("\r\n".join(lines).encode() + body)
        options = [
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout=30s",
            "-s",
            _HERE.parent / "wrk.lua",
        ]
        printed = subprocess.check_output(["wrk", *options, self.url, "--", folder], text=True)
        requests, microseconds, errors = map(float, printed.splitlines()[-1].split())
        if errors:
            raise SystemExit(f"{errors:.0f} requests to {self.url} failed.")
        self.infer(samples[0])  # Waits out what wrk left in the queue.
        return requests / microseconds * 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def running(peer: Peer, environments: Path, probe: Feeds) -> AbstractContextManager[Running]:
    name, port = peer.server.lower(), free_port()
    command = [environments.absolute() / name / "bin/python", _HERE / f"{name}_app.py"]
    if peer.server == "lowbit":
        command = [*peer.command, peer.model.absolute(), "--port", str(port)]
    return started(command, peer.variables(port), port, _WIRES[peer.server], probe)


@contextmanager
def started(
    command: Sequence[object], variables: Mapping[str, str], port: int, wire: wires.Wire, probe: Feeds
) -> Iterator[Running]:
    """Runs a server's command, from when it first answers ``probe`` on ``port``."""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **variables}
    client = httpx2.Client(trust_env=False, timeout=60, limits=httpx2.Limits(max_keepalive_connections=0))
    with client, tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            server = Running(f"http://127.0.0.1:{port}", wire, Path(folder), client)
            _wait_for_answer(server, process, probe)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Some peers leave their workers behind.


def _wait_for_answer(server: Running, process: subprocess.Popen, probe: Feeds) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.HTTPError):
            server.infer(probe)
            return
        time.sleep(0.3)
    raise SystemExit(f"A server did not start:\n{(server.folder / 'log').read_text()[-3000:]}")
