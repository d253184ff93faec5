"""Two replicas that share a PostgreSQL and a data folder."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from support import bundles
from support.server import Server, binary_request, wait_for

pytestmark = pytest.mark.slow


def feeds(number):
    return {"x": np.full((1, 3), number, np.float32)}


@pytest.fixture
def replicas(postgres, tmp_path):
    model, env = bundles.scale(tmp_path / "m.lowbit", 3), {"LOWBIT_JOBS_DB": postgres.new_database()}
    options = (model, "--data-dir", tmp_path / "data", "--watch", "--workers", 1, "--job-lease-seconds", 2)
    starting = [Server(tmp_path / name, *options, env=env) for name in "ab"]  # both create the tables
    with starting[0] as one, starting[1] as other:
        yield one, other
    assert not list(tmp_path.glob("data/jobs*"))
    assert all(postgres.password[:4] not in server.log_path.read_text() for server in starting)


def pile_up(one, other, count):
    """Jobs of which both replicas hold some, with their workers stopped."""
    for worker in one.workers() + other.workers():
        worker.suspend()
    jobs = [(one, other)[number % 2].submit("m", feeds(number)).ok(202) for number in range(count)]
    wait_for(lambda: all(s.metric("lowbit_jobs_unfinished", state="running") == 128 for s in (one, other)))
    return jobs


def resume(server):
    for worker in server.workers():
        worker.resume()


def check_results(server, jobs):
    assert [server.result(job)["y"][0, 0] for job in jobs] == [3 * number for number in range(len(jobs))]


def test_one_replica_is_killed_and_the_other_finishes_and_serves_all(replicas):
    one, other = replicas
    jobs = pile_up(one, other, 200)
    one.kill()
    resume(other)
    check_results(other, jobs)
    assert other.metric("lowbit_jobs_finished_total", state="succeeded") == 200


def test_a_replica_that_was_frozen_cannot_overwrite_what_the_other_finished(replicas):
    one, other = replicas
    jobs = pile_up(one, other, 130)
    frozen = psutil.Process(one.process.pid)
    frozen.suspend()
    try:
        resume(other)
        # A replica that is frozen inside a transaction keeps its rows until the database ends that.
        wait_for(lambda: not other.metric("lowbit_jobs_unfinished"), seconds=90)
        before = other.get("/v2/jobs?limit=1000").ok()
    finally:
        resume(one)
        frozen.resume()
    wait_for(lambda: not one.metric("lowbit_jobs_unfinished"))
    check_results(one, jobs)
    assert one.get("/v2/jobs?limit=1000").ok() == before
    assert one.metric("lowbit_jobs_finished_total") == 0


def test_either_replica_answers_for_any_job(replicas):
    one, other = replicas
    with ThreadPoolExecutor(8) as threads:
        for key in "abcde":
            submit = lambda server, key=key: server.submit("m", feeds(1), {"Idempotency-Key": key})  # noqa: E731
            assert len({answer.ok(202)["id"] for answer in threads.map(submit, replicas * 4)}) == 1
        jobs = list(threads.map(lambda n: replicas[n % 2].submit("m", feeds(n)).ok(202), range(200)))
    check_results(other, jobs)
    assert sum(server.stats("m")["inference_count"] for server in replicas) >= 205
    wait_for(lambda: sum(server.metric("lowbit_jobs_finished_total") for server in replicas) == 205)

    x = np.random.default_rng(0).standard_normal((900_000, 3), np.float32)
    job = one.call("POST", "/v2/models/m/jobs", *binary_request({"x": x})).ok(202)
    assert (3 * x).tobytes() in other.result(job, "?binary=true").body

    job = one.compile("added", model=bundles.adding(np.ones(3, np.float32)).SerializeToString()).ok(202)
    assert other.result(job).ok()["model_version"] == "1"
    for server in replicas:
        wait_for(lambda server=server: server.get("/v2/models/added/ready").status == 200)
        assert server.infer("added", feeds(1))["y"][0, 0] == 2


def test_jobs_outlast_a_crash_of_the_database_and_inference_goes_on(replicas, postgres):
    one, other = replicas
    jobs = pile_up(one, other, 130)
    assert other.call("DELETE", f"/v2/jobs/{jobs[-1]['id']}").ok()["state"] == "cancelled"
    postgres.stop()
    try:
        resume(one)
        resume(other)
        one.submit("m", feeds(1)).expect(503, "not_ready", "job database")
        assert one.infer("m", feeds(1))["y"][0, 0] == 3
        assert one.get("/v2/health/ready").status == 200
    finally:
        postgres.start()
    check_results(one, jobs[:-1])
    one.result(jobs[-1]).expect(409, "job_cancelled")


def test_results_are_kept_and_new_jobs_refused_past_the_limit(postgres, tmp_path):
    model, env = bundles.ones(tmp_path / "m.lowbit"), {"LOWBIT_JOBS_DB": postgres.new_database()}
    with Server(tmp_path, model, "--max-results-bytes", "1MB", env=env) as server:
        jobs = [server.job(server.submit("m", {"size": [100_000]}).ok(202), wait=55) for _ in range(3)]
        server.submit("m", {"size": [1]}).expect(429, "queue_full", "--max-results-bytes")
        assert [server.result(job)["y"].sum() for job in jobs] == [100_000] * 3
        server.call("DELETE", f"/v2/jobs/{jobs[0]['id']}/result").ok()
        assert server.result(server.submit("m", {"size": [1]}).ok(202))["y"] == 1
