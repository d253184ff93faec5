"""A worker's main loop: load, warm up, then run steps until the server hangs up."""

import contextlib
import gc
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator

from lowbit.errors import LowbitError
from lowbit.kernels.library import helper_threads
from lowbit.runtime.quota import memory_quota
from lowbit.workers.executor import Executor
from lowbit.workers.frames import FrameDecoder, FrameEncoder
from lowbit.workers.lifetime import exit_with_server
from lowbit.workers.memory import MemoryLimit
from lowbit.workers.messages import Failure, FromWorker, Load, Ready, Results, Step, ToWorker, UseVariables

_READ_BYTES = 96 << 10  # below the size at which malloc maps fresh pages for each call
_HOLD_RESULTS_SECONDS = 0.001
_SPIN_SECONDS = 0.0005
_IDLE_SECONDS = 1
_RELEASE_EVERY_SECONDS = 10


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._encoder = FrameEncoder()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, message: FromWorker) -> None:
        for part in self._encoder.encode(message):
            self._connection.sendall(part)

    def spin(self) -> None:
        """Busy-polls for the next message, since waking a sleeping CPU can take longer than a small model."""
        until = time.monotonic() + _SPIN_SECONDS
        while not self._poll.poll(0) and time.monotonic() < until:
            os.sched_yield()

    def receive(self) -> Iterator[ToWorker | None]:
        """Yields the messages, and one None each time that they pause for a second."""
        decoder = FrameDecoder[ToWorker](ToWorker)
        paused = True
        while True:
            try:
                if gap := decoder.gap():
                    messages = decoder.advance(size_bytes := self._connection.recv_into(gap))
                else:
                    messages = decoder.feed(data := self._connection.recv(_READ_BYTES))
                    size_bytes = len(data)
            except BlockingIOError:
                paused = True
                self._set_read_timeout(0)
                yield None
                continue
            if not size_bytes:
                return
            if paused:
                paused = False
                self._set_read_timeout(_IDLE_SECONDS)
            yield from messages

    def _set_read_timeout(self, seconds: int) -> None:
        """Python's own timeout would add a system call to each read."""
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def _serve(channel: _Channel) -> None:
    messages = channel.receive()
    load = next(messages, None)
    if not isinstance(load, Load):
        return
    memory = MemoryLimit(load.max_memory_bytes)
    try:
        if load.max_memory_bytes is None:
            memory.allow(memory_quota().free_bytes)
        executor = Executor(load, memory)
    except (LowbitError, MemoryError) as error:
        memory.lift()
        channel.send(Failure(str(error) or "The worker ran out of memory."))
        return
    memory.lift()
    gc.freeze()
    channel.send(Ready(executor.reason_not_to_batch))
    idle_since = released_at = 0.0
    for message in messages:
        if isinstance(message, Step) and message.spare_threads:  # so there are CPUs to spare
            back_to_back = time.monotonic() - idle_since < 2 * _SPIN_SECONDS
            with helper_threads(message.spare_threads):
                _run_step(executor, message, channel)
            idle_since = time.monotonic()
            if back_to_back:
                channel.spin()
        elif isinstance(message, Step):
            _run_step(executor, message, channel)
        elif isinstance(message, UseVariables):
            executor.variables.use(message.paths)
            channel.send(Ready())
        if message is None or time.monotonic() > released_at + _RELEASE_EVERY_SECONDS:
            del message
            executor.release_memory()
            released_at = time.monotonic()


def _run_step(executor: Executor, step: Step, channel: _Channel) -> None:
    """Runs a step's batches. Quick ones share a reply; a slow one's result is sent at once."""
    results = []
    reply_by = time.monotonic() + _HOLD_RESULTS_SECONDS
    for batch in step.batches:
        results.append(executor.run(batch, step))
        if batch is step.batches[-1] or time.monotonic() > reply_by:
            channel.send(Results(results))
            results = []
            reply_by = time.monotonic() + _HOLD_RESULTS_SECONDS


def main(descriptor: int) -> None:
    threading.Thread(target=exit_with_server, daemon=True).start()
    with socket.socket(fileno=descriptor) as connection, contextlib.suppress(ConnectionError):
        connection.setblocking(True)
        _serve(_Channel(connection))
