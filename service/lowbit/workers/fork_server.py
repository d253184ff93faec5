"""The fork server: imports what workers need once, then forks each of them, so that they share that memory.

The server asks for a worker by sending two sockets to our stdin. One carries the worker's messages. The other
is its lifeline: we write its process id there, and later its exit status, each on a line.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

import onnx.parser
import onnxruntime

from lowbit.bundle.manifest import (
    GRAPH_MEMBER,
    REPORT_MEMBER,
    WEIGHTS_MEMBER,
    Manifest,
    SampleSpec,
    TensorSpec,
)
from lowbit.bundle.writer import write_bundle
from lowbit.errors import LowbitError
from lowbit.runtime.arena import TINY_MODEL, share_arena
from lowbit.runtime.quota import memory_quota
from lowbit.workers import child
from lowbit.workers.executor import Executor
from lowbit.workers.frames import FrameDecoder
from lowbit.workers.memory import MemoryLimit
from lowbit.workers.messages import Load, ToWorker


class _ForkServer:
    def __init__(self) -> None:
        self._requests = socket.socket(fileno=os.dup(0))
        self._requests.setblocking(True)
        self._lifelines: dict[int, int] = {}  # by process id
        self._signals = os.pipe()
        os.set_blocking(self._signals[1], False)
        signal.set_wakeup_fd(self._signals[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        """Returns when the server hangs up."""
        while True:
            readable, _, _ = select.select([self._requests.fileno(), self._signals[0]], [], [])
            if self._signals[0] in readable:
                os.read(self._signals[0], 4096)
                self._report_exits()
            if self._requests.fileno() in readable:
                asked, descriptors, _, _ = socket.recv_fds(self._requests, 1, 2)
                if not asked:
                    return
                self._fork(*descriptors)

    def _fork(self, connection: int, lifeline: int) -> None:
        try:
            if not (pid := os.fork()):
                self._become_worker(connection, lifeline)
        except OSError as error:
            _tell(lifeline, -(error.errno or 1))
            os.close(lifeline)
        else:
            self._lifelines[pid] = lifeline
            _tell(lifeline, pid)
        os.close(connection)

    def _become_worker(self, connection: int, lifeline: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(lifeline, 0)
            for descriptor in (lifeline, self._requests.detach(), *self._signals, *self._lifelines.values()):
                os.close(descriptor)
            onnxruntime.set_seed(int.from_bytes(os.urandom(3)))  # or all would draw the same random numbers
            child.main(connection)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _report_exits(self) -> None:
        while self._lifelines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if (lifeline := self._lifelines.pop(ended[0], None)) is not None:
                _tell(lifeline, os.waitstatus_to_exitcode(ended[1]))
                os.close(lifeline)


def _tell(lifeline: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(lifeline, b"%d\n" % number)


def _rehearse() -> None:
    """Loads a tiny bundle as a worker would, so that workers share the modules and tables that this makes."""
    x, y = (TensorSpec(name, "float32", ("n",)) for name in "xy")
    manifest = Manifest(
        producer="lowbit",
        precision="fp32",
        inputs=(x,),
        outputs=(y,),
        batchable=True,
        samples={"x": SampleSpec((1,))},
    )
    graph = onnx.parser.parse_model(TINY_MODEL).SerializeToString()
    members = {GRAPH_MEMBER: graph, REPORT_MEMBER: b"{}", WEIGHTS_MEMBER: bytes(64)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tiny.lowbit")
        write_bundle(path, manifest, {name: [memoryview(data)] for name, data in members.items()})
        Executor(Load(str(path), 1, 0, None), MemoryLimit(None))
    FrameDecoder[ToWorker](ToWorker)
    memory_quota()


def main() -> None:
    # A service manager may signal every process at once, but the server must drain before workers stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    share_arena()
    with contextlib.suppress(OSError, LowbitError):  # without a temporary folder, workers only share less
        _rehearse()
    gc.freeze()  # a collection in a worker would write to, and so copy, every page that holds an object
    _ForkServer().serve()


if __name__ == "__main__":
    main()
