"""Inference jobs. They run in the model's own queue, behind its synchronous requests."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from lowbit.errors import LowbitError
from lowbit.serving.inference import Inference
from lowbit.serving.jobs import payloads
from lowbit.serving.jobs.records import Claim, JobHandler, Outcome
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.scheduling.memory_budget import MemoryBudget
from lowbit.serving.tasks.calls import TaskCall, answer
from lowbit.serving.telemetry.metrics import SUCCESS

_MAX_CLAIMED_JOBS = 256
_INLINE_BYTES = 256 << 10

Result = TypeVar("Result")


def target_of(model: ServedModel) -> str:
    return f"{model.name}/{model.bundle.digest}"


def inference_handler(registry: Registry, target: str) -> JobHandler | None:
    """The handler claims two batches for each worker, so that none idles while results are stored."""
    for model in (*registry.models(target.partition("/")[0]), *registry.draining):
        if model.ready and target_of(model) == target:
            max_jobs = min(2 * model.max_batch_size * model.pool.config.max_workers, _MAX_CLAIMED_JOBS)
            run = partial(_run, model, registry.memory)
            return JobHandler(target, max_jobs, max(1, model.admission.max_bytes // 4), run)
    return None


async def in_thread_if_large(size_bytes: int, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if size_bytes > _INLINE_BYTES else work()


async def _run(model: ServedModel, memory: MemoryBudget, claim: Claim) -> Outcome:
    """The result counts against ``memory`` until the runner has stored it."""
    try:
        is_task = claim.job.kind != "infer"
        result = await (_run_task(model, claim) if is_task else _run_tensors(model, memory, claim))
    except LowbitError as error:
        model.metrics.record_job(error.code)
        raise
    memory.count_result(claim, len(result))
    model.metrics.record_job(SUCCESS)
    return Outcome("succeeded", result)


async def _run_task(model: ServedModel, claim: Claim) -> bytes:
    call, claim.payload = msgspec.msgpack.decode(claim.payload, type=TaskCall), b""
    return await answer(Inference(model, call.timeout_seconds, background=True), call)


async def _run_tensors(model: ServedModel, memory: MemoryBudget, claim: Claim) -> bytes:
    options, feeds = await in_thread_if_large(len(claim.payload), lambda: payloads.unpack(claim.payload))
    claim.payload = b""
    inference = Inference(model, options.timeout_seconds, background=True)
    inference.outputs = tuple(options.outputs)  # checked and admitted when the job was submitted
    outputs = await inference.run(feeds)
    options = replace(options, parameters=inference.reply_parameters())
    size_bytes = sum(array.nbytes for array in outputs.values())
    memory.count_result(claim, size_bytes)
    return await in_thread_if_large(size_bytes, lambda: payloads.pack(options, outputs))
