"""Follows a page as its reader would, from the top, in the present folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from lowbit.cli.main import app

_DOCUMENTED_ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):8000")
_SHELL = """set -eo pipefail
curl() { command curl --fail-with-body --silent --show-error --max-time 120 --noproxy '*' "$@"; }
"""


def run_lowbit(command):
    """In this process, which saves importing the compiler for each command."""
    result = CliRunner().invoke(app, shlex.split(command.replace("\\\n", " "), comments=True)[1:])
    assert result.exit_code == 0, f"{command}\n{result.output}\n{result.exception!r}"


def follow(page, steps, address):
    """``address`` stands in for localhost:8000. Python blocks share their names."""
    names = {"__name__": "__main__"}
    for step in steps:
        code, where = _DOCUMENTED_ADDRESS.sub(address, step.code), f"{page}:{step.line}"
        hosts = set(re.findall(r"https?://([^/\s'\"]+)", code))
        assert hosts <= {address}, f"{where} calls another host; mark it <!-- not run: REASON -->"
        assert address in code or not code.startswith("curl"), f"{where} does not call localhost:8000"
        if step.language == "python":
            exec(compile("\n" * step.line + code, page, "exec"), names)
        elif code.startswith("lowbit") and not re.search(r"[|<>$&;]", code):
            run_lowbit(code)
        else:
            env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
            done = subprocess.run(["bash", "-c", _SHELL + code], env=env, capture_output=True)
            assert done.returncode == 0, f"{where}: {code}\n{done.stdout[:500]}\n{done.stderr[-500:]}"
