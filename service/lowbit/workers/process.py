"""The server's handle on one worker process."""

import asyncio
import contextlib
import signal
import socket
from collections import deque
from collections.abc import Callable

from lowbit.workers.forking import ForkedProcess, ForkServer
from lowbit.workers.frames import FrameDecoder, FrameEncoder
from lowbit.workers.messages import Failure, FromWorker, Load, Ready, Results, ToWorker, UseVariables

_SOCKET_BUFFER_BYTES = 1 << 20


def describe_exit(status: int | None) -> str:
    if status is None:
        return "ended"
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"


class Worker(asyncio.Protocol):
    def __init__(self, on_results: Callable[["Worker", Results], None]) -> None:
        self.closed = asyncio.Event()
        self.dismissed = False
        """The server killed it on purpose, so neither the model nor its requests are to blame."""
        self.read_everything = True
        """False when it died before reading its last message, which then cannot have been the cause."""
        self.idle_since = 0.0
        self._on_results = on_results
        self._encoder = FrameEncoder()
        self._decoder = FrameDecoder[FromWorker](FromWorker)
        self._answers: deque[asyncio.Future[Ready | Failure | None]] = deque()
        self._process: ForkedProcess | None = None
        self._transport: asyncio.Transport | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def spawn(self, fork_server: ForkServer) -> None:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            self._process = await fork_server.fork(theirs)
            self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: self, sock=ours
            )
            on_failure.pop_all()
        if self.dismissed:
            self.dismiss()

    def send(self, message: ToWorker) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.writelines(self._encoder.encode(message))

    def ask(self, message: Load | UseVariables) -> asyncio.Future[Ready | Failure | None]:
        """Sends a message and returns its future answer, which is None if the process exits first."""
        answer: asyncio.Future[Ready | Failure | None] = asyncio.get_running_loop().create_future()
        if self.closed.is_set():
            answer.set_result(None)
        else:
            self._answers.append(answer)
            self.send(message)
        return answer

    def dismiss(self) -> None:
        self.dismissed = True
        self._kill()

    async def reap(self) -> str:
        """Makes sure that the process is gone, and says how it ended."""
        if self._process is None:
            return "did not start"
        if self.closed.is_set():  # it is exiting by itself: keep its own exit status
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), 1)
        self._kill()
        return describe_exit(await self._process.wait())

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            if isinstance(message, Results):
                self._on_results(self, message)
            else:
                self._answer(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.read_everything = error is None  # closing a socket with unread bytes resets it
        self.closed.set()
        while self._answers:
            self._answer(None)

    def _answer(self, message: Ready | Failure | None) -> None:
        answer = self._answers.popleft()
        if not answer.done():
            answer.set_result(message)

    def _kill(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
