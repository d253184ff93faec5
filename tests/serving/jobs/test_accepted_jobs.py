"""What a 202 promises: the job finishes whatever happens to its version, and its result stays."""

import asyncio
import json
import sqlite3

import numpy as np
import pytest

from lowbit.serving.errors import NotReadyError
from lowbit.serving.jobs.db.client import DatabaseClient
from lowbit.serving.jobs.db.database import Database
from lowbit.serving.jobs.db.leases import LeasingStore
from lowbit.serving.jobs.records import NewJob
from lowbit.serving.settings import JobSettings
from support import bundles
from support.server import Server, envelope, wait_for

X = {"x": np.ones((1, 3), np.float32)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accepted")
    (folder / "models").mkdir()
    limits = ("--request-timeout-seconds", 0.3, "--max-results-bytes", "1MB", "--max-batch-size", 1)
    with Server(folder, "models", "--workers", 1, *limits) as running:
        running.models = folder / "models"
        yield running


def hold_up(server, model, feeds):
    """Submits jobs to stopped workers. Returns them, and the function that lets the workers go on."""
    workers = server.workers()
    for worker in workers:
        worker.suspend()
    return [server.submit(model, each).ok(202) for each in feeds], lambda: [w.resume() for w in workers]


@pytest.mark.parametrize("change", ["delete", "unload", "replace"])
def test_jobs_outlast_their_version_and_keep_its_variables(server, change, tmp_path):
    name, route = change, f"/v2/repository/models/{change}"
    if change == "replace":
        bundle = bundles.shift(server.models / f"{name}.lowbit")
        server.change(name, "load").ok()
    else:
        server.upload(name, bundle := bundles.shift(tmp_path / "m")).ok()
    server.write(name, "offset", {"x": np.full(3, 10, np.float32)}).ok()
    jobs, resume = hold_up(server, name, [X] * 6)
    try:  # each change answers after the request timeout, with every job still unfinished
        if change == "delete":
            server.call("DELETE", f"{route}/versions/1").ok()
        elif change == "unload":
            server.change(name, "unload").ok()
        else:
            bundles.shift(bundle, 2)
            server.change(name, "load").ok()
        assert {server.job(job)["state"] for job in jobs} == {"queued", "running"}
    finally:
        resume()
    assert [server.result(job)["y"][0, 0] for job in jobs] == [11] * 6
    wait_for(lambda: any(f"Stopped serving '{name}'" in entry["message"] for entry in server.log()))
    if change == "delete":
        server.upload(name, bundle).ok()
        assert not server.get(f"/v2/models/{name}/variables").ok()["variables"][0]["modified"]


def test_a_job_whose_version_goes_while_it_is_being_sent_is_not_accepted(server, tmp_path):
    server.upload("slow", bundles.scale(tmp_path / "m", 9)).ok()
    body = json.dumps(envelope(X)).encode()
    connection = server.begin("POST", "/v2/models/slow/jobs", body[:1], {"Content-Length": len(body)})
    wait_for(lambda: server.metric("lowbit_requests_in_progress", model="slow") == 1)
    server.call("DELETE", "/v2/repository/models/slow/versions/1").ok()
    wait_for(lambda: any("Stopped serving 'slow'" in entry["message"] for entry in server.log()))
    connection.send(body[1:])
    server.finish(connection).expect(503, "not_ready", "retry")


def test_results_and_keys_stay_and_only_the_model_that_fills_the_limit_is_refused(server, tmp_path):
    server.upload("small", bundles.scale(tmp_path / "small")).ok()
    server.upload("large", bundles.ones(tmp_path / "large")).ok()
    key = {"Idempotency-Key": "k"}
    mine = server.job(server.submit("small", X, key).ok(202), wait=55)
    jobs, resume = hold_up(server, "large", [{"size": [150_000]}] * 8)  # 600 kB each
    resume()
    wait_for(lambda: server.job(jobs[3])["state"] == "succeeded")
    server.submit("large", {"size": [1]}).expect(429, "queue_full", "--max-results-bytes", "DELETE")
    assert server.result(server.submit("small", X).ok(202))["y"][0, 0] == 2
    assert server.submit("small", X, key).ok(202) == mine
    assert server.result(mine)["y"][0, 0] == 2
    assert server.job(jobs[-1])["state"] == "queued"  # past twice the limit, it waits for room
    server.call("DELETE", f"/v2/jobs/{jobs[-1]['id']}/result").expect(409, "job_not_finished")

    for job in jobs:
        assert server.result(job)["y"].sum() == 150_000
        assert server.call("DELETE", f"/v2/jobs/{job['id']}/result").ok()["state"] == "succeeded"
    server.result(jobs[0]).expect(404, "not_found", "deleted")
    assert server.result(server.submit("large", {"size": [1]}).ok(202))["y"] == 1


def test_a_model_that_is_down_for_a_moment_keeps_its_old_jobs(tmp_path):
    database = Database(tmp_path / "jobs.sqlite")
    store = LeasingStore(database, JobSettings(job_lease_seconds=10))

    def state_at(seconds, can_run):
        database.now = lambda _: seconds
        store.recover(*(({"m/d"}, ()) if can_run else ((), {"m/d"})))
        return store.find(job.id).state

    database.now = lambda _: 0
    job = store.add(NewJob("1", "infer", "m", 1, "m/d", 1, None, ""), b"x")
    history = [(100, True), (103, False), (106, True), (109, False), (135, False), (137, False)]
    assert [state_at(*moment) for moment in history] == ["queued"] * 5 + ["failed"]
    database.close()


def test_an_old_sqlite_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    client = DatabaseClient(tmp_path, JobSettings())
    with pytest.raises(NotReadyError, match=r"SQLite 3\.35 or later.*3\.34\.1.*--jobs-db"):
        asyncio.run(client.store(lambda store: store.unfinished_targets()))
    client.close()


def test_a_server_that_could_not_keep_jobs_takes_none(tmp_path):
    with Server(tmp_path, bundles.scale(tmp_path / "m.lowbit"), "--max-jobs", 0) as server:
        server.submit("m", X).expect(409, "conflict", "Jobs are off")
        assert server.infer("m", X)["y"][0, 0] == 2
