"""Job handles and deadlines."""

import asyncio

import numpy as np
import pytest

from lowbit_client import (
    AsyncClient,
    ConflictError,
    DeadlineError,
    InvalidInputError,
    JobCancelledError,
    NotFoundError,
    jobs,
)
from lowbit_client.routes import calling
from sdk.relay import STALL
from support.bundles import FOREVER, TABLE, lookup_feeds
from support.server import wait_for

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_result_can_be_fetched_again_and_by_another_client(each_client, connect):
    job = each_client.submit("scale", {"x": X.tolist()}, outputs=["y"])
    other = connect(key="calls").job(job.id)
    for result in (job.result(timeout=60), job.result(timeout=0), other.result()):
        assert (list(result), result.model_version) == (["y"], "1")
        np.testing.assert_array_equal(result["y"], 2 * X, strict=True)
    assert other.status()["state"] == "succeeded"


def test_a_job_outlives_its_deadline_until_it_is_cancelled(relay, connect, monkeypatch):
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0.1)
    client = connect(relay.url)
    job = client.submit("lookup", lookup_feeds([1], turns=FOREVER))
    try:
        relay.play()
        with pytest.raises(DeadlineError) as raised:
            job.result(timeout=0.4)
        assert isinstance(raised.value, TimeoutError)
        assert len(relay.seen) <= 5  # long polls, not a busy loop
        assert job.status(wait=0.1)["state"] in ("queued", "running")
    finally:
        assert job.cancel()["state"] == "cancelled"
    with pytest.raises(JobCancelledError):
        job.result()


def test_a_failed_job_raises_what_infer_would(client):
    feeds = lookup_feeds([len(TABLE)])
    for call in (lambda: client.infer("lookup", feeds), client.submit("lookup", feeds).result):
        with pytest.raises(InvalidInputError) as raised:
            call()
        assert (raised.value.status, raised.value.code) == (400, "inference_failed")


def test_infer_gives_its_deadline_to_the_server(relay, connect):
    client = connect(relay.url)
    client.infer("lookup", lookup_feeds([1]))
    with pytest.raises(DeadlineError):
        client.infer("lookup", lookup_feeds([1], turns=FOREVER), timeout=0.25)
    wait_for(lambda: b'"timeout":250000' in relay.seen[-1].body)


def test_deadlines_hold_when_nothing_answers(relay, connect):
    client = connect(relay.url)
    job = client.submit("scale", {"x": X})
    for call in (lambda: client.infer("scale", {"x": X}, timeout=0.1), lambda: job.result(timeout=0.1)):
        relay.play(STALL)  # for longer than the test would wait without a deadline
        with pytest.raises(DeadlineError):
            call()


def test_a_key_of_your_own_names_one_job(client, new_model):
    key = new_model[-8:]
    first = client.submit("scale", {"x": X}, idempotency_key=key)
    assert client.submit("scale", {"x": X.tolist()}, idempotency_key=key).id == first.id
    assert client.submit("scale", {"x": X}).id != client.submit("scale", {"x": X}).id
    with pytest.raises(ConflictError):
        client.submit("scale", {"x": X + 1}, idempotency_key=key)


def test_listing_follows_the_pages(client, monkeypatch):
    monkeypatch.setattr(calling, "_PAGE_JOBS", 2)
    handles = [client.submit("shift", {"x": X}) for _ in range(5)]
    for job in handles:
        job.result(timeout=60)
    newest_first = [job.id for job in reversed(handles)]
    assert [status["id"] for status in client.jobs("shift", state="succeeded")][:5] == newest_first
    assert [status["id"] for status in client.jobs(limit=3)] == newest_first[:3]
    assert client.jobs("shift", state="failed") == []
    with pytest.raises(NotFoundError):
        client.job("0" * 32)


def test_a_cancelled_wait_leaves_the_async_client_usable(server):
    async def main():
        async with AsyncClient(server.url, "calls") as client:
            job = await client.submit("lookup", lookup_feeds([1], turns=FOREVER))
            waiting = asyncio.create_task(job.result())
            assert (await client.infer("scale", {"x": X}))["y"].tolist() == (2 * X).tolist()
            assert not waiting.done()
            waiting.cancel()
            assert (await job.cancel())["state"] == "cancelled"

    asyncio.run(main())
