"""A stored bundle is batched only if its graph bears out what its manifest says."""

import asyncio

import numpy as np

from lowbit.serving.inference import Inference
from lowbit.serving.service import Service
from lowbit.serving.settings import make_settings
from support import bundles


async def infer(model, x):
    with Inference(model, 60) as inference:
        inference.admit()
        inference.check({"x": x}, (), {})
        return (await inference.run({"x": x}))["y"].tolist()


def test_requests_to_a_bundle_whose_rows_mix_run_alone(tmp_path, caplog):
    async def main():
        paths = (bundles.relative_to_peak(tmp_path / "mixes.lowbit"), bundles.scale(tmp_path / "m.lowbit"))
        service = Service(make_settings(paths=paths, data_dir=tmp_path / "data"))
        async with service.running():
            await service.wait_for_models()
            model = service.registry.resolve("mixes")
            assert model.max_batch_size == 1 < service.registry.resolve("m").max_batch_size
            return await asyncio.gather(*(infer(model, np.float32([[1, 2, 3]]) + i) for i in range(40)))

    assert asyncio.run(main()) == [[[-2, -1, 0]]] * 40
    assert "ReduceMax node 'peak' combines values from different rows" in caplog.text
