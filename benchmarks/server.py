"""A real `lowbit serve` process for a benchmark to talk to."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

LOWBIT = [sys.executable, "-m", "lowbit"]
_START_SECONDS = 120


@contextmanager
def serving(bundle: Path, *options: str) -> Iterator[tuple[str, int]]:
    """Serve a bundle on loopback. Yields its model's URL, once all is ready, and the server's process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v2/models/{bundle.stem}"
    with tempfile.TemporaryDirectory() as data:
        command = [*LOWBIT, "serve", bundle, *options, "--port", str(port), "--data-dir", data]
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            try:
                _wait_until_ready(f"http://127.0.0.1:{port}/v2/health", process)
                yield url, process.pid
            finally:
                process.terminate()


def _wait_until_ready(url: str, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if httpx2.get(f"{url}/ready", trust_env=False).status_code == 200:
                return
        time.sleep(0.1)
    raise SystemExit("The server did not become ready; its log is above.")
