"""Busy-polling around lone, quick requests, on a fake clock that moves only when a CPU is yielded."""

import asyncio
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from lowbit.serving.scheduling import dispatcher
from lowbit.serving.scheduling.batcher import Batcher, Request
from lowbit.serving.settings import WorkerSettings
from lowbit.serving.telemetry.metrics import ModelMetrics
from lowbit.workers import child
from lowbit.workers.messages import BatchResult, Load, Results, Step

TICK_SECONDS = 0.00004


@pytest.fixture
def yields(monkeypatch):
    seen = []
    for module in (child, dispatcher):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 1 + TICK_SECONDS * len(seen)))
        monkeypatch.setattr(module, "os", SimpleNamespace(sched_yield=lambda: seen.append(1)))
    return seen


@pytest.mark.parametrize(("spare_threads", "waiting", "expected"), [(1, b"", 13), (1, b"x", 0), (0, b"", 0)])
def test_a_worker_polls_after_lone_steps_in_a_row(yields, monkeypatch, spare_threads, waiting, expected):
    monkeypatch.setattr(child, "Executor", lambda *_: mock.Mock(reason_not_to_batch=None))
    monkeypatch.setattr(child, "MemoryLimit", mock.Mock())
    monkeypatch.setattr(child, "gc", mock.Mock())
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(waiting)
        channel = child._Channel(theirs)
        channel.receive = lambda: iter([Load("", 1, 1, None), *[Step([], spare_threads)] * 2])
        child._serve(channel)
    assert len(yields) == expected


@pytest.mark.parametrize(("seconds", "threads", "expected"), [(1e-4, None, 8), (0.01, None, 0), (1e-4, 1, 0)])
def test_the_server_polls_when_the_last_answer_was_quick(yields, monkeypatch, seconds, threads, expected):
    pool = mock.Mock(ready=[1], has_idle=True)
    monkeypatch.setattr(dispatcher, "Pool", lambda *_: pool)
    monkeypatch.setattr(dispatcher, "cpu_quota", lambda: 2)

    async def main():
        settings = WorkerSettings(threads=threads)
        host = dispatcher.Host(mock.Mock())
        host.memory.ordinary_bytes.return_value = 1
        subject = dispatcher.Dispatcher(None, Batcher(None, 1, 1), settings, ModelMetrics(), host)
        for _ in range(2):
            subject.submit(Request({}, (), asyncio.Future(), 1, 60))
            for _ in range(50):
                await asyncio.sleep(0)
            subject.on_results(pool.acquire(), Results([BatchResult([{}], seconds)]))

    asyncio.run(main())
    assert len(yields) == expected
