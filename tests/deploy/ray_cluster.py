"""Ray nodes on this machine, started with Ray's own commands. Use them only inside ``only_loopback``."""

import contextlib
import json
import secrets
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from deploy.programs import TOOLS, fetch, run, running
from support.server import wait_for

PROGRAMS = TOOLS / "ray/bin"
DASHBOARD = "http://127.0.0.1:8265"
TOKEN = secrets.token_hex()
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": TOKEN,
    "PYTHONUNBUFFERED": "1",
}


class Node:
    def __init__(self, process):
        self._process = psutil.Process(process.pid)

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def kill(self):
        """As in a power cut. `ray stop` would end every Ray on the machine, by name."""
        processes = self.processes()
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)


@contextlib.contextmanager
def _node(log_path, *flags, env):
    flags = ("--block", "--num-cpus=2", "--object-store-memory=100000000", *flags)
    with running(log_path, str(PROGRAMS / "ray"), "start", *flags, env=ENVIRONMENT | env) as process:
        started = Node(process)

        def is_up():
            time.sleep(0.2)
            assert process.poll() is None, log_path.read_text()
            return "block forever" in log_path.read_text()

        try:
            wait_for(is_up, seconds=240)
            yield started
        finally:
            started.kill()


@contextlib.contextmanager
def head(folder, env):
    with tempfile.TemporaryDirectory() as short:  # its sockets' paths must fit in 107 bytes
        try:
            with _node(folder / "head.log", "--head", f"--temp-dir={short}", env=env) as started:
                yield started
        finally:
            for logs in Path(short).glob("session_latest/logs"):
                shutil.move(logs.resolve(), folder / "logs")


def second_node(folder, env, proxy_port):
    flags = ("--address=127.0.0.1:6379", "--dashboard-agent-listen-port=0")
    ports = ("--min-worker-port=20000", "--max-worker-port=20999")
    env = env | {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(proxy_port)}
    return _node(folder / "second.log", *flags, *ports, env=env)


def deploy(config_path):
    run(str(PROGRAMS / "serve"), "deploy", "--address", DASHBOARD, config_path, env=ENVIRONMENT)


def application():
    """What Ray Serve says of the application named lowbit."""
    time.sleep(0.5)
    body = fetch(f"{DASHBOARD}/api/serve/applications/", Authorization=f"Bearer {TOKEN}")
    return json.loads(body)["applications"].get("lowbit", {}) if body else {}
