"""The inference core with real workers and no transport, as a new protocol would call it."""

import asyncio

import numpy as np
import pytest

import lowbit
from lowbit.errors import InvalidInputError
from lowbit.serving.errors import NotReadyError, QueueFullError
from lowbit.serving.inference import Inference
from lowbit.serving.service import Service
from lowbit.serving.settings import make_settings
from lowbit.serving.tasks.spreading import Spread
from lowbit.tasks.inputs import make_inputs
from support import bundles
from support.repositories import embedder

FEEDS = {"x": np.float32([[1, 2, 3]])}


async def infer(model, feeds, outputs=(), background=False):
    with Inference(model, 60, background=background) as inference:
        inference.admit().charge(100)
        inference.check(feeds, outputs, {})
        return await inference.run(feeds)


def test_requests_are_admitted_checked_run_and_recorded(tmp_path):
    async def main():
        paths = (bundles.scale(tmp_path / "m.lowbit"),)
        service = Service(make_settings(paths=paths, data_dir=tmp_path / "data", max_queue_requests=1))
        async with service.running():
            await service.wait_for_models()
            model = service.registry.resolve("m")
            first, second = await asyncio.gather(
                infer(model, FEEDS, ["y"]), infer(model, FEEDS), return_exceptions=True
            )
            assert {name: value.tolist() for name, value in first.items()} == {"y": [[2, 4, 6]]}
            assert isinstance(second, QueueFullError)
            with pytest.raises(InvalidInputError, match="FP64, but the model expects FP32"):
                await infer(model, {"x": np.ones((1, 3))})
            assert (await infer(model, FEEDS, background=True))["total"] == 6
        with pytest.raises(NotReadyError):
            await infer(model, FEEDS)
        return model

    model = asyncio.run(main())
    assert model.metrics.outcomes == {"success": 1, "queue_full": 1, "invalid_input": 1, "not_ready": 1}
    assert (model.admission.requests, model.admission.held_bytes) == (0, 0)


def test_a_job_that_has_begun_ends_before_the_next_begins(tmp_path):
    """Or all would hold their rows in memory together, and a restart would lose the progress of all."""
    lowbit.compile(embedder(tmp_path / "source").folder, path := tmp_path / "m.lowbit", precision="fp32")
    ended = []

    async def embed(model, count):
        task = model.manifest.task
        job = Inference(model, 60, background=True)
        ended.append(len((await Spread(job, task, make_inputs(task, ["a"] * count)).result).values))

    async def main():
        service = Service(make_settings(paths=(path,), data_dir=tmp_path / "data", workers=1))
        async with service.running():
            await service.wait_for_models()
            await asyncio.gather(*(embed(service.registry.resolve("m"), count) for count in (512, 256, 128)))

    asyncio.run(main())
    assert ended == [512, 256, 128]
