"""Inference jobs on one server, from submitting to expiry."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import bundles
from support.bundles import FOREVER, TABLE, lookup_feeds
from support.server import Server, binary_request, envelope, wait_for

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    bundles.scale(folder / "models/scale.lowbit")
    bundles.echo(folder / "models/echo.lowbit")
    bundles.slow_lookup(folder / "models/lookup.lowbit", batchable=False)
    limits = ("--max-jobs", 12, "--max-jobs-bytes", "1MB", "--stuck-seconds", 1)
    with Server(folder, "models", "--workers", 1, *limits) as running:
        assert running.get("/v2/jobs").ok() == {"jobs": [], "next": None}
        running.get(f"/v2/jobs/{'0' * 32}").expect(404, "not_found")
        assert not list(running.data_dir.glob("jobs*"))  # looking does not open the store
        yield running


@pytest.fixture
def resume(server):
    """Until it is called, the workers are stopped and jobs pile up."""
    wait_for(lambda: server.metric("lowbit_workers") == len(server.workers()) == 3)
    workers = server.workers()
    for worker in workers:
        worker.suspend()
    yield lambda: [worker.resume() for worker in workers]
    for worker in server.workers():
        worker.resume()


def test_a_job_answers_as_infer_does(server):
    accepted = server.submit("scale", {"x": X}, id="mine", outputs=[{"name": "y"}])
    job = accepted.ok(202)
    assert accepted.headers["Location"] == f"/v2/jobs/{job['id']}"
    assert (job["state"], job["kind"], job["model_version"]) == ("queued", "infer", "1")
    done = server.job(job, wait=30)
    assert done["state"] == "succeeded"
    assert done["created_at"] <= done["started_at"] <= done["finished_at"] < done["expires_at"]
    assert server.result(job).body == server.infer("scale", {"x": X}, id="mine", outputs=[{"name": "y"}]).body
    assert server.result(job, "?binary=true").body.endswith((2 * X).tobytes())
    assert server.call("DELETE", f"/v2/jobs/{job['id']}").ok() == done
    assert server.metric("lowbit_jobs_finished_total", model="scale", state="succeeded") >= 1


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_type_comes_back_exactly(server, shape):
    feeds = {name: np.full(shape, 1, name) for name in bundles.ECHO_TYPES if name != "string"}
    feeds |= {"string": np.full(shape, "é\0x", object), "uint64": np.full(shape, 2**64 - 1, np.uint64)}
    result = server.result(server.submit("echo", feeds).ok(202))
    assert result.ok()["outputs"] == server.infer("echo", feeds).ok()["outputs"]


def test_a_large_binary_job(server):
    x = np.random.default_rng(0).standard_normal((900_000, 3), np.float32)
    request = binary_request({"x": x}, parameters={"binary_data_output": True}, outputs=[{"name": "y"}])
    job = server.call("POST", "/v2/models/scale/jobs", *request).ok(202)
    assert server.result(job).body.endswith((2 * x).tobytes())


def test_mistakes_are_refused_at_once_and_a_failure_keeps_its_error(server):
    server.submit("scale", {"x": X.T}).expect(400, "invalid_input", "[n, 3]")
    server.submit("absent", {"x": X}).expect(404, "not_found")
    server.submit("scale", {"x": X}, {"Idempotency-Key": "k" * 201}).expect(400, "invalid_input")
    for path in ("/a%00b", "/x/result", f"/{'0' * 32}?wait=30"):
        server.get(f"/v2/jobs{path}").expect(404, "not_found")
    for path in ("/x?wait=-1", "/x?wait=nan", "?limit=0", "?after=x", f"?after={10**30}", "?state=done"):
        server.get(f"/v2/jobs{path}").expect(400, "invalid_input")

    job = server.submit("lookup", lookup_feeds(99)).ok(202)
    server.result(job).expect(400, "inference_failed")
    assert server.job(job)["error"] == server.infer("lookup", lookup_feeds(99)).json | {"status": 400}


def test_an_idempotency_key_makes_one_job(server):
    key = {"Idempotency-Key": "it's; a key"}
    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(lambda _: server.submit("scale", {"x": X}, key).ok(202)["id"], range(8)))
    assert len(ids) == 1
    server.submit("scale", {"x": X + 1}, key).expect(409, "conflict", "Idempotency-Key")
    server.submit("scale/versions/1", {"x": X}, key).expect(409, "conflict")
    assert server.submit("lookup", lookup_feeds(1), key).ok(202)["id"] not in ids


def test_the_backlog_is_capped_listed_and_cancelled_and_yields_to_requests(server, resume):
    wait_for(lambda: not server.metric("lowbit_jobs_unfinished"))
    jobs = [
        server.submit("lookup", lookup_feeds(n % 10), {"Idempotency-Key": f"k{n}"}).ok(202) for n in range(12)
    ]
    refused = server.submit("lookup", lookup_feeds(1))
    refused.expect(429, "queue_full", "--max-jobs")
    assert refused.headers["Retry-After"] == "1"
    assert server.submit("lookup", lookup_feeds(3), {"Idempotency-Key": "k3"}).ok(202)["id"] == jobs[3]["id"]
    wait_for(lambda: server.metric("lowbit_jobs_unfinished", model="lookup", state="queued") == 10)

    listed, query = [], ""
    for _ in range(3):
        page = server.get(f"/v2/jobs?model=lookup&state=queued&limit=4{query}").ok()
        listed, query = listed + page["jobs"], f"&after={page['next']}"
    assert page["next"] is None
    assert [job["id"] for job in listed] == [job["id"] for job in reversed(jobs[2:])]
    assert server.get("/v2/jobs?model=%00'").ok()["jobs"] == []

    last = jobs.pop()
    assert server.job(last, wait=0.1)["state"] == "queued"
    server.get(f"/v2/jobs/{last['id']}/result").expect(409, "job_not_finished")
    polling = server.begin("GET", f"/v2/jobs/{last['id']}?wait=1e9")
    assert server.call("DELETE", f"/v2/jobs/{last['id']}").ok()["state"] == "cancelled"
    assert server.finish(polling).ok()["state"] == "cancelled"
    server.result(last).expect(409, "job_cancelled")

    # The request is answered although jobs without end were sent before it.
    server.call("DELETE", f"/v2/jobs/{jobs.pop(2)['id']}").ok()
    endless = server.submit("lookup", lookup_feeds(1, FOREVER)).ok(202)
    request = server.begin_infer("lookup", lookup_feeds(2))
    wait_for(lambda: server.metric("lowbit_requests_in_progress") == 1)
    resume()
    assert server.finish(request)["y"] == TABLE[2]
    assert [server.result(job)["y"] for job in jobs] == [TABLE[n % 10] for n in range(11) if n != 2]

    # Cancelling frees the worker that a job holds.
    wait_for(lambda: server.job(endless)["state"] == "running")
    server.call("DELETE", f"/v2/jobs/{endless['id']}").ok()
    assert server.infer("lookup", lookup_feeds(4))["y"] == TABLE[4]


def test_the_backlog_is_capped_in_bytes(server, resume):
    body, headers = binary_request({"x": np.ones((50_000, 3), np.float32)})
    job = server.call("POST", "/v2/models/scale/jobs", body, headers).ok(202)
    server.call("POST", "/v2/models/scale/jobs", body, headers).expect(429, "queue_full", "--max-jobs-bytes")
    resume()
    assert server.job(job, wait=30)["state"] == "succeeded"


def test_a_version_finishes_its_jobs_before_it_is_unloaded(server, resume):
    jobs = [server.submit("lookup", lookup_feeds(n)).ok(202) for n in range(8)]
    unloading = server.begin("POST", "/v2/repository/models/lookup/unload")
    wait_for(lambda: server.get("/v2/models/lookup").status == 404)
    resume()
    server.finish(unloading).ok()
    assert [server.job(job)["state"] for job in jobs] == ["succeeded"] * 8
    server.change("lookup", "load").ok()


def test_waiting_behind_other_work_does_not_use_up_a_jobs_time(server, resume):
    ahead = server.submit("lookup", lookup_feeds(1)).ok(202)
    job = server.submit("lookup", lookup_feeds(2), parameters={"timeout": 1_000_000}).ok(202)
    wait_for(lambda: server.metric("lowbit_queued_requests", model="lookup") == 1)
    later = server.infer("lookup", lookup_feeds(3), parameters={"timeout": 1_100_000})
    later.expect(504, "deadline_exceeded")  # so the job has now waited for longer than its timeout
    resume()
    assert (server.result(ahead)["y"], server.result(job)["y"]) == (TABLE[1], TABLE[2])


def test_a_deadline(server):
    body = envelope(lookup_feeds(1, FOREVER), parameters={"timeout": 50_000})
    job = server.call("POST", "/v2/models/lookup/jobs", body).ok(202)
    server.result(job).expect(504, "deadline_exceeded", "--job-timeout-seconds")


@pytest.mark.slow
def test_results_expire_and_free_their_key_and_their_space(tmp_path):
    with Server(tmp_path, bundles.scale(tmp_path / "m.lowbit"), "--job-ttl-seconds", 0.2) as server:
        job = server.submit("m", {"x": X}, {"Idempotency-Key": "k"}).ok(202)
        wait_for(lambda: server.get(f"/v2/jobs/{job['id']}").status == 404)
        assert server.submit("m", {"x": X + 1}, {"Idempotency-Key": "k"}).ok(202)["id"] != job["id"]
        database = sqlite3.connect(server.data_dir / "jobs.sqlite")
        wait_for(lambda: database.execute("SELECT count(*) FROM lowbit_job_pieces").fetchone() == (0,))
        database.close()
