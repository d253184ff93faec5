"""Jobs outlive their server."""

import contextlib
import sqlite3

import numpy as np
import pytest

from support import bundles
from support.bundles import FOREVER, lookup_feeds
from support.server import Server, wait_for


def feeds(number):
    return {"x": np.full((1, 3), number, np.float32)}


def test_200_jobs_survive_a_kill_and_none_runs_on_other_weights(tmp_path):
    bundles.scale(tmp_path / "models/kept.lowbit", 3)
    bundles.scale(tmp_path / "models/changed.lowbit", 3)
    lost = bundles.scale(tmp_path / "models/lost.lowbit", 5).read_bytes()
    options = ("models", "--workers", 1, "--job-lease-seconds", 1)
    with Server(tmp_path, *options) as server:
        jobs = [server.submit("kept", feeds(number)).ok(202) for number in range(20)]
        server.result(jobs[-1]).ok()
        for worker in server.workers():
            worker.suspend()
        jobs += [server.submit("kept", feeds(number)).ok(202) for number in range(20, 200)]
        replaced, stranded = (server.submit(name, feeds(1)).ok(202) for name in ("changed", "lost"))
        wait_for(lambda: server.job(jobs[20])["state"] == "running")
        assert server.job(jobs[-1])["state"] == "queued"
        server.kill()

    bundles.scale(tmp_path / "models/changed.lowbit", 4)
    bundles.scale(tmp_path / "models/lost.lowbit", 4)
    (copy,) = (path for path in server.data_dir.glob("cache/*.lowbit") if path.read_bytes() == lost)
    copy.unlink()
    with Server(tmp_path, *options) as server:
        wait_for(lambda: server.metric("lowbit_jobs_finished_total") == 181)  # without being asked for any
        assert [server.result(job)["y"][0, 0] for job in jobs] == [3 * number for number in range(200)]
        assert server.stats("kept")["execution_count"] < 90
        assert (server.result(replaced)["y"][0, 0], server.infer("changed", feeds(1))["y"][0, 0]) == (3, 4)
        server.result(stranded).expect(409, "conflict", "can load the model version")


@pytest.mark.slow
def test_sigterm_answers_long_polls_and_hands_jobs_back(tmp_path):
    with Server(tmp_path, bundles.slow_lookup(tmp_path / "m.lowbit"), "--workers", 1) as server:
        job = server.submit("m", lookup_feeds(1, FOREVER)).ok(202)
        polling = server.begin("GET", f"/v2/jobs/{job['id']}?wait=60")
        wait_for(lambda: server.job(job)["state"] == "running")
    assert server.process.returncode == 0
    assert server.finish(polling).ok()["state"] == "running"
    with contextlib.closing(sqlite3.connect(server.data_dir / "jobs.sqlite")) as database, database:
        assert database.execute("SELECT state, lost_leases FROM lowbit_jobs").fetchall() == [("queued", 0)]
        database.execute("UPDATE lowbit_schema SET version = 99")

    with Server(tmp_path, "m.lowbit") as server:
        server.get(f"/v2/jobs/{job['id']}").expect(503, "not_ready", "schema 99", "upgrade")
        assert server.infer("m", lookup_feeds(2))["y"] == 3


@pytest.mark.slow
def test_jobs_that_each_kill_a_worker_all_fail_and_the_model_recovers(tmp_path):
    model = bundles.slow_lookup(tmp_path / "m.lowbit", batchable=False)
    with Server(tmp_path, model, "--workers", 1) as server:
        jobs = [server.submit("m", lookup_feeds(0, FOREVER)).ok(202) for _ in range(3)]
        for deaths in range(1, 7):
            wait_for(lambda: server.metric("lowbit_workers") == 1)
            (worker,) = server.workers()
            busy = worker.cpu_times().user + 0.1
            wait_for(lambda worker=worker, busy=busy: worker.cpu_times().user > busy)
            worker.kill()
            wait_for(lambda deaths=deaths: server.metric("lowbit_worker_deaths_total") == deaths)
        for job in jobs:
            assert server.job(job, wait=5)["error"]["code"] == "worker_crashed"
        wait_for(lambda: server.get("/v2/models/m/ready").status == 200)
        assert server.infer("m", lookup_feeds(1))["y"] == bundles.TABLE[1]
