"""The messages between the server and a worker. A worker answers messages in the order sent."""

import msgspec

from lowbit.runtime.batching import Tensors
from lowbit.tasks.inputs import Inputs


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Load(_Message):
    """The first message. Answered with Ready once the model is warm, or with Failure."""

    bundle_path: str
    threads: int
    max_output_bytes: int
    max_memory_bytes: int | None


class UseVariables(_Message):
    """The files that hold written variables' values, for later steps. Answered with Ready."""

    paths: dict[str, str]


class Batch(msgspec.Struct, array_like=True, gc=False):
    """Requests that the model's batching strategy can join."""

    members: list[Tensors]
    outputs: tuple[str, ...]
    pieces: list[Inputs] = []
    """Pieces of task calls, one for each member. The members then have no tensors."""


class Step(_Message):
    """Batches to run. Answered with one or more Results, which together cover the batches in order."""

    batches: list[Batch]
    spare_threads: int = 0
    """Threads that our operators may borrow, because the server has no other work."""
    run_bytes: int = 1 << 62
    """The memory that each run may take."""
    keep_bytes: int = 1 << 62
    """The memory that the worker may keep for later runs."""
    large: bool = False
    """``run_bytes`` is the most that the server can spare."""


class Ready(_Message):
    reason_not_to_batch: str | None = None
    """In the answer to Load: why the graph does not bear out the manifest's claim to be batchable."""


class Failure(_Message):
    message: str
    bad_input: bool = False


class OutOfMemory(_Message):
    least_bytes: int = 0
    """The run needs at least this much."""
    divisible: bool = False
    """The request has several independent rows, so it can run in pieces."""


Outcome = Tensors | Failure | OutOfMemory


class BatchResult(msgspec.Struct, array_like=True, gc=False):
    members: list[Outcome]
    compute_seconds: float
    preprocess_seconds: float = 0.0
    """The part of that time which a task spent outside the model."""


class Results(_Message):
    batches: list[BatchResult]


ToWorker = Load | UseVariables | Step
FromWorker = Ready | Failure | Results


def refuse_large_output(name: str, size_bytes: int, max_bytes: int) -> Failure:
    return Failure(
        f"Output {name!r} takes {size_bytes} bytes and the limit is {max_bytes}; send smaller inputs or raise"
        " --max-tensor-bytes.",
        bad_input=True,
    )
