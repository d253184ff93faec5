"""The server's side of the fork server, which starts workers quickly and lets them share their libraries."""

import asyncio
import contextlib
import os
import signal
import socket
import sys

_BLAS_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_SECRET_VARIABLES = ("LOWBIT_API_KEY", "LOWBIT_ADMIN_KEY", "LOWBIT_JOBS_DB", "PGPASSWORD")
_RETRY_SECONDS = 0.01


def child_environment() -> dict[str, str]:
    """The server's environment without its secrets, and with BLAS limited to one thread."""
    inherited = {name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES}
    return inherited | dict.fromkeys(_BLAS_THREAD_VARIABLES, "1")


class ForkedProcess:
    """A worker process. It exits when its lifeline closes, as happens when the server dies."""

    def __init__(self, pid: int, lines: asyncio.StreamReader, lifeline: asyncio.StreamWriter) -> None:
        self.pid = pid
        self._status = asyncio.create_task(self._read_status(lines, lifeline))

    def kill(self) -> None:
        if not self._status.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    async def wait(self) -> int | None:
        """Its exit status, or None if it outlived the fork server that knew it."""
        return await asyncio.shield(self._status)

    @staticmethod
    async def _read_status(lines: asyncio.StreamReader, lifeline: asyncio.StreamWriter) -> int | None:
        with contextlib.closing(lifeline):
            return int(line) if (line := await lines.readline()) else None


class ForkServer:
    """Starts with the first worker, and again if it has died. Workers carry on without it."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._requests: socket.socket | None = None
        self._turn = asyncio.Lock()

    async def fork(self, connection: socket.socket) -> ForkedProcess:
        """Starts a worker that talks on ``connection``."""
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as on_failure:
            with theirs:
                lines, lifeline = await asyncio.open_unix_connection(sock=ours)
                on_failure.callback(lifeline.close)
                async with self._turn:
                    await self._send([connection.fileno(), theirs.fileno()])
            if not (line := await lines.readline()):
                raise OSError("the fork server ended; see the server's log")
            if (pid := int(line)) < 0:
                raise OSError(-pid, os.strerror(-pid))
            on_failure.pop_all()
        return ForkedProcess(pid, lines, lifeline)

    async def stop(self) -> None:
        process, requests = self._process, self._requests
        self._process = self._requests = None
        if process is not None and requests is not None:
            requests.close()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _send(self, descriptors: list[int]) -> None:
        if self._requests is not None:
            with contextlib.suppress(ConnectionError):
                return await _send_descriptors(self._requests, descriptors)
            await self.stop()
        await _send_descriptors(await self._start(), descriptors)

    async def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "lowbit.workers.fork_server"),
                stdin=theirs.fileno(),
                env=child_environment(),
                start_new_session=True,  # Ctrl-C reaches the server alone
            )
            on_failure.pop_all()
        ours.setblocking(False)
        self._requests = ours
        return ours


async def _send_descriptors(requests: socket.socket, descriptors: list[int]) -> None:
    while True:
        with contextlib.suppress(BlockingIOError):
            socket.send_fds(requests, [b"w"], descriptors)
            return
        await asyncio.sleep(_RETRY_SECONDS)
