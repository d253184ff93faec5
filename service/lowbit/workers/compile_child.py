"""A process that compiles one model. It reads a CompileOrder, and writes a line for each event."""

import contextlib
import errno
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec
import onnx
from google.protobuf.message import DecodeError, Message

from lowbit.compiler.frontend import hub
from lowbit.compiler.options import parse_options
from lowbit.compiler.pipeline import CompileRequest
from lowbit.errors import LowbitError, ModelError
from lowbit.workers.compiling import CompileOrder, Progress, Refusal
from lowbit.workers.lifetime import exit_with_server
from lowbit.workers.memory import MemoryLimit, largest_share_bytes

_NICENESS = 10  # inference comes first
_MOST_NAME_BYTES = 1024
_OUT_OF_MEMORY = (
    "Compiling ran out of memory; give the server more memory or a higher --max-compile-memory-bytes, or"
    " compile the model yourself and upload the bundle."
)


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in a message, found by walking its schema so that none is missed."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in (value,) if isinstance(value, Message) else value:
                yield from _tensors(child)


def _source(order: CompileOrder) -> str | Path:
    """What to compile. Whatever files an uploaded model names, it reads only the weights sent with it."""
    if order.model_path.startswith(hub.SCHEME):
        return order.model_path
    path = Path(order.model_path)
    data = path.read_bytes()
    if data.startswith(hub.SCHEME.encode()):
        return data[:_MOST_NAME_BYTES].decode(errors="replace").strip()
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        bytes(2 * len(data))  # protobuf reports lack of memory as damage; this then raises MemoryError
        return path  # the compiler explains what is wrong with the file
    external = [tensor for tensor in _tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    if not external:
        return path
    locations = [entry for tensor in external for entry in tensor.external_data if entry.key == "location"]
    if order.weights_path is None or len({entry.value for entry in locations}) != 1:
        raise ModelError(
            f"Tensor {external[0].name!r} is in another file, which an uploaded model may not read; save all"
            " the model's external data in one file and upload that too, as -F weights=@model.onnx.data."
        )
    folder, weights = Path(tempfile.mkdtemp()), Path(order.weights_path)  # in the scratch folder
    (folder / weights.name).symlink_to(weights)
    for entry in locations:
        entry.value = weights.name
    (folder / path.name).write_bytes(model.SerializeToString())
    return folder / path.name


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the server ends us, and puts the job back in the queue
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=CompileOrder)
    threading.Thread(target=exit_with_server, daemon=True).start()
    os.nice(_NICENESS * order.beside_inference)
    events = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is not an event

    def tell(event: Progress | Refusal) -> None:
        with contextlib.suppress(BrokenPipeError):  # the server has died, and the thread above will end us
            events.write(msgspec.json.encode(event) + b"\n")

    memory = MemoryLimit(order.max_memory_bytes)
    if order.max_memory_bytes is None:
        memory.allow(largest_share_bytes())
    try:
        request = CompileRequest(_source(order), parse_options(**order.options), order.calibration_path)
        request.compile(Path(order.output_path), lambda step, fraction: tell(Progress(step, float(fraction))))
    except (LowbitError, OSError) as error:
        disk_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        code = error.code if isinstance(error, LowbitError) and not disk_full else None
        tell(Refusal(str(error).encode(errors="backslashreplace").decode(), code))
    except MemoryError:
        tell(Refusal(_OUT_OF_MEMORY, ModelError.code))


if __name__ == "__main__":
    main()
