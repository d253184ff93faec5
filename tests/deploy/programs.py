"""Finds and runs the programs that install-tools.sh installs."""

import contextlib
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

from support.server import environment

CHECKOUT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("LOWBIT_TEST_TOOLS", CHECKOUT / "build/deploy-tools")).absolute()
SEARCH_PATH = os.pathsep.join([f"{TOOLS}/conda/bin", f"{TOOLS}/debian/usr/bin", os.environ["PATH"]])


def _command(program, arguments):
    found = shutil.which(program, path=SEARCH_PATH)
    if found is None:
        pytest.skip(f"needs {program}; `make test-deploy` installs it")
    return [found, *map(str, arguments)]


def attempt(program, *arguments, env=None, **options):
    env = environment(PATH=SEARCH_PATH) | (env or {})
    return subprocess.run(_command(program, arguments), env=env, capture_output=True, text=True, **options)


def run(program, *arguments, **options):
    done = attempt(program, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def running(log_path, program, *arguments, env=None, **options):
    command = _command(program, arguments)
    with log_path.open("wb") as log:
        process = subprocess.Popen(command, env=environment(**env or {}), stdout=log, stderr=log, **options)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        process.wait()


def fetch(url, context=None, **headers):
    """The body, or None unless the answer is a success."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    opener.addheaders = list(headers.items())
    with contextlib.suppress(OSError), opener.open(url, timeout=10) as reply:
        return reply.read().decode()
    return None
