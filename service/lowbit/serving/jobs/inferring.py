"""Inference as a job. It joins the model's own queue, in the lane that yields to synchronous requests."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from lowbit.serving.jobs import payloads
from lowbit.serving.jobs.records import Claim, Outcome
from lowbit.serving.jobs.runner import Lane
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.settings import Settings

_MOST_JOBS_IN_HAND = 256
_INLINE_BYTES = 256 << 10

Result = TypeVar("Result")


def target_of(model: ServedModel) -> str:
    return f"{model.name}/{model.bundle.digest}"


def inference_lane(model: ServedModel, settings: Settings) -> Lane:
    """It holds two batches for each worker, so that none idles while the store is written."""
    batch_jobs = settings.max_batch_size if model.batching else 1
    max_jobs = min(2 * batch_jobs * model.pool.plan.max_workers, _MOST_JOBS_IN_HAND)
    return Lane(target_of(model), max_jobs, max(1, settings.max_queue_bytes // 4), partial(_run, model))


async def off_loop_if_large(size_bytes: int, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if size_bytes > _INLINE_BYTES else work()


async def _run(model: ServedModel, claim: Claim) -> Outcome:
    terms, feeds = await off_loop_if_large(len(claim.payload), lambda: payloads.unpack(claim.payload))
    claim.payload = b""
    outputs = await model.submit(feeds, tuple(terms.outputs), terms.timeout_seconds, background=True)
    size_bytes = sum(array.nbytes for array in outputs.values())
    return Outcome("succeeded", await off_loop_if_large(size_bytes, lambda: payloads.pack(terms, outputs)))
