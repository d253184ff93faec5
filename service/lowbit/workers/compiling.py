"""Runs a compile in a process of its own, where it can neither stall nor crash the server."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from lowbit.errors import ModelError
from lowbit.workers.forking import child_environment
from lowbit.workers.process import describe_exit

_MAX_EVENT_BYTES = 16 << 20


class CompileOrder(msgspec.Struct):
    model_path: str
    """An hf:// name, or an uploaded file that holds an ONNX model or such a name."""
    calibration_path: str | None
    output_path: str
    options: dict[str, Any]
    max_memory_bytes: int | None
    weights_path: str | None = None
    """The uploaded model's external data."""
    beside_inference: bool = True
    """If so, the compile yields the CPU."""


class Progress(msgspec.Struct, tag=True, frozen=True):
    stage: str
    fraction: float


class Refusal(msgspec.Struct, tag=True):
    message: str
    code: str | None
    """The error's code, or None if the disk was full or failed."""


_EVENT: msgspec.json.Decoder[Progress | Refusal] = msgspec.json.Decoder(Progress | Refusal)


async def compile_apart(
    order: CompileOrder, scratch: Path, on_progress: Callable[[Progress], None]
) -> Refusal | None:
    """Returns None on success. Cancelling kills the process, which writes only under ``scratch``."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "lowbit.workers.compile_child"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=child_environment() | {"TMPDIR": str(scratch)},
        start_new_session=True,
        limit=_MAX_EVENT_BYTES,
    )
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        process.stdin.write(msgspec.json.encode(order) + b"\n")
        async for line in process.stdout:
            event = _EVENT.decode(line)
            if isinstance(event, Refusal):
                return event
            on_progress(event)
        if status := await process.wait():
            return Refusal(
                f"The compiler {describe_exit(status)}, perhaps for lack of memory; see the server's log and"
                " --max-compile-memory-bytes, or compile the model yourself and upload the bundle.",
                ModelError.code,
            )
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        process.stdin.close()
