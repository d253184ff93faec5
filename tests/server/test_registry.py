"""Changing what is served while requests run, on real workers and without HTTP."""

import asyncio
import contextlib
import math

import numpy as np
import pytest
import uvloop

from lowbit.errors import BundleError
from lowbit.serving.cache import BundleCache
from lowbit.serving.discovery import Source
from lowbit.serving.errors import NotFoundError
from lowbit.serving.registry import Registry
from lowbit.serving.settings import Settings
from server import bundles

X = np.ones((1, 3), np.float32)


@contextlib.asynccontextmanager
async def open_registry(folder, **settings):
    registry = Registry(Settings(data_dir=folder / "data", **settings))
    try:
        yield registry
    finally:
        await registry.close()


async def first_value(registry, **options):
    return (await registry.resolve("m").submit({"x": X}, ("y",), math.inf, **options))["y"][0, 0]


@pytest.mark.slow
def test_swaps_under_load_fail_no_request(tmp_path):
    async def scenario():
        async with open_registry(tmp_path, workers=1) as registry:
            await registry.load(Source("m", 1, bundles.scale(tmp_path / "a", 1)))
            seen, stop = [], asyncio.Event()

            async def call():
                while not stop.is_set():
                    if (value := await first_value(registry)) not in seen[-1:]:
                        seen.append(value)

            caller = asyncio.create_task(call())
            await registry.load(Source("m", 1, bundles.scale(tmp_path / "b", 2)))
            with pytest.raises(BundleError):
                await registry.load(Source("m", 1, bundles.scale(tmp_path / "c", graph=b"not a graph")))
            await registry.load(Source("m", 2, bundles.scale(tmp_path / "d", 3)))
            assert await first_value(registry, background=True) == 3
            registry.pins["m"] = 1
            await registry.unload("m", 2)
            assert await first_value(registry) == 2
            stop.set()
            await caller
            assert seen[:2] == [1, 2]
            with pytest.raises(NotFoundError):
                registry.resolve("m", "2")

    uvloop.run(scenario())


@pytest.mark.slow
def test_variables_reach_every_worker_and_its_replacement(tmp_path):
    async def scenario():
        async with open_registry(tmp_path, workers=2) as registry:
            model = await registry.load(Source("m", 1, bundles.shift(tmp_path / "m")))

            async def answers():
                return set(await asyncio.gather(*(first_value(registry) for _ in range(8))))

            assert await answers() == {2}
            np.full(3, 10, np.float32).tofile(tmp_path / "offset")
            await model.pool.use_variables({"offset": str(tmp_path / "offset")})
            assert await answers() == {11}
            for worker in model.pool.ready:
                worker.dismiss()
            assert await answers() == {11}
            await model.pool.use_variables({})
            assert await answers() == {2}

    uvloop.run(scenario())


def test_the_cache_repairs_a_damaged_copy_and_prunes_only_what_nobody_holds(tmp_path):
    source = bundles.scale(tmp_path / "m.lowbit")
    ours, theirs = BundleCache(tmp_path / "data"), BundleCache(tmp_path / "data")
    copy = ours.acquire(source)
    theirs.prune()
    assert copy.bundle.path.read_bytes() == source.read_bytes()
    copy.release()

    copy.bundle.path.write_bytes(source.read_bytes().replace(b"factor", b"FACTOR"))
    theirs.acquire(source).release()
    assert copy.bundle.path.read_bytes() == source.read_bytes()
    ours.prune()
    assert not copy.bundle.path.exists()
