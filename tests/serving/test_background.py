"""A background task that fails or stalls harms no other work."""

import asyncio
import threading

from lowbit.serving.service import Service
from lowbit.serving.settings import make_settings
from lowbit.serving.storage.model_store import ModelStore


def watching(folder):
    return Service(make_settings(data_dir=folder, watch=True, watch_seconds=0.05))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_the_watcher_and_the_job_runner_outlive_errors(tmp_path, monkeypatch, caplog):
    scans, runs = [], []

    def scan(_):
        scans.append(1)
        if 2 <= len(scans) <= 4:
            raise RuntimeError("a bad scan")
        return {}

    async def run_jobs():
        runs.append(asyncio.current_task())
        if len(runs) == 1:
            raise RuntimeError("a bad run")
        await asyncio.Event().wait()

    async def main():
        service = watching(tmp_path)
        service.jobs.run = run_jobs
        async with service.running():
            await until(lambda: len(scans) > 6 and len(runs) == 2)
            assert not runs[1].done()
            count = service.collectors.get_sample_value
            assert [count("lowbit_background_errors_total", {"task": t}) for t in ("watch", "jobs")] == [3, 1]

    monkeypatch.setattr(ModelStore, "list_all", scan)
    asyncio.run(main())
    assert sum("a bad scan" in message for message in caplog.messages) == 1


def test_scans_of_a_stalled_volume_do_not_pile_up(tmp_path, monkeypatch):
    scans, back = [], threading.Event()

    def scan(_):
        scans.append(1)
        if len(scans) > 1:
            back.wait(30)
        return {}

    async def main():
        service = watching(tmp_path)
        async with service.running():
            await until(lambda: len(scans) == 2)
            indexes = asyncio.gather(*(service.repository.list_all() for _ in range(100)))
            await asyncio.sleep(0.3)  # many turns of the watcher
            assert await asyncio.to_thread(len, scans) == 2
            back.set()
            assert await indexes == [{}] * 100
            assert len(scans) < 50

    monkeypatch.setattr(ModelStore, "list_all", scan)
    asyncio.run(main())
