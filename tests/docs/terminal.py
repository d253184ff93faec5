"""Types a guide's commands into one shell, as its reader would. Only the ports differ."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile

from support.server import environment

_PRELUDE = r"""
set -eo pipefail
curl() { command curl --fail-with-body --silent --show-error --max-time 120 "$@"; }
stop_server() { if [ -n "$server" ]; then kill $server; wait $server; fi; }
in_another_terminal() {
    stop_server
    "$@" & server=$!
    until command curl --fail --silent "localhost:$LOWBIT_PORT/v2/health/ready" > /dev/null; do
        kill -0 $server
        sleep 0.2
    done
}
"""
_EPILOGUE = "stop_server; wait"


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return str(first.getsockname()[1]), str(second.getsockname()[1])


def _command(step):
    if step.language == "python":
        return f"python -c {shlex.quote(step.code)}"
    if step.code.startswith("lowbit serve") and not step.code.endswith("&"):
        return f"in_another_terminal {step.code}"
    return step.code.replace(" && ", "\n")  # `set -e` overlooks a failure before &&


def type_into_shell(steps, folder, programs):
    """Returns all that was printed. ``programs`` is the folder of the active environment's commands."""
    ports = dict(zip(("8000", "8001"), _free_ports(), strict=True))
    script = re.sub(r"\b800[01]\b", lambda found: ports[found[0]], "\n".join(map(_command, steps)))
    assert set(re.findall(r"https?://([^/:\s'\"]+)", script)) <= {"localhost"}, "it calls another host"
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        shell = subprocess.Popen(
            ["bash", "-c", f"{_PRELUDE}{script}\n{_EPILOGUE}"],
            cwd=folder,
            env=environment(PATH=path, LOWBIT_PORT=ports["8000"], no_proxy="localhost"),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        printed = output.read()
    assert shell.returncode == 0, printed[-4000:]
    return printed
