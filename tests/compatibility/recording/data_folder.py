"""Records a data folder, as a server leaves it that is killed in the middle of its work.

That server's clock is 25 years slow, so each test opens data whose leases, and whose default time to
live, ended long ago. The jobs that must still be there were finished with a time to live of 1,000 years.
"""

import shutil
from pathlib import Path

import numpy as np

from compatibility.recording.model import WEIGHT_SHAPES, inputs
from compatibility.surface import stock_answers
from lowbit_client import Client
from support.server import Server, envelope, wait_for

_YEAR_SECONDS = 365 * 86400
_SLOW_CLOCK = f"import time\nnow = time.time\ntime.time = lambda: now() - {25 * _YEAR_SECONDS}\n"
LONG_TTL = ("--job-ttl-seconds", 1000 * _YEAR_SECONDS)
_VERSIONS = ("int4", "e4m3fnuz", "e5m2", "e4m3fn")


def slow_clock():
    """The environment for such a server."""
    Path("clock").mkdir(exist_ok=True)
    Path("clock/sitecustomize.py").write_text(_SLOW_CLOCK)
    return {"PYTHONPATH": str(Path("clock").absolute())}


def record_data_folder(folder, feeds):
    home, clock = Path("server").absolute(), slow_clock()
    options = ("--workers", 1, "--shutdown-delay-seconds", 60, *LONG_TTL)

    with Server(home, "--workers", 1, env=clock) as server:
        for name in _VERSIONS:
            server.upload("m", folder / "bundles" / f"{name}.lowbit").ok()
        expired = server.job(server.submit("m", feeds).ok(202), wait=55)
    with Server(home, *options, env=clock) as server, Client(server.url) as client:
        compiled = client.compile("spare", "model.onnx", variable=["matrix", "offset"])
        compiled.result(timeout=120)
        record = {"expired_job": expired, "next_version": str(len(_VERSIONS) + 1)}
        record["versions"] = [
            _write_variables(client, model, version, feeds, seed)
            for seed, (model, version) in enumerate([("m", 1), ("m", 2), ("spare", 1)])
        ]
        client.load("m", version=1)
        client.unload("m", version=3)
        client.delete("m", version=4)
        client.unload("spare")
        record["index"] = client.index()
        record |= _finish_jobs(server, client, feeds, compiled)
        record |= _interrupt_jobs(server, client, feeds)
    record["jobs"] = [job for job in record["jobs"] if job["id"] != expired["id"]]
    shutil.copytree(server.data_dir, folder / "lowbit-data")
    return record


def _write_variables(client, model, version, feeds, seed):
    random, values = np.random.default_rng(seed + 10), {}
    for name in ("matrix", "offset"):
        client.write_variable(
            model, name, np.float32(random.normal(0, 0.5, WEIGHT_SHAPES[name])), version=version
        )
        value = client.read_variable(model, name, version=version)
        values[name] = {"tensors": dict(value), "parameters": value.parameters}
    return {
        "model": model,
        "version": version,
        "variables": client.variables(model, version=version),
        "values": values,
        "report": client.report(model, version=version),
        "answers": dict(client.infer(model, feeds, version=version)),
    }


def _finish_jobs(server, client, feeds, compiled):
    request = envelope(feeds, id="first", outputs=[{"name": "replaceable"}, {"name": "echo"}])
    keyed = {"path": "/v2/models/m/jobs", "body": request, "headers": {"Idempotency-Key": "only once"}}
    succeeded = server.call("POST", **keyed).ok(202)
    failed = server.submit("m", feeds | {"ids": feeds["ids"] + 99}).ok(202)
    binary = client.submit("m", feeds, outputs=["relu", "echo"], version=2)
    return {
        "keyed_request": keyed,
        "keyed_job": succeeded["id"],
        "finished_jobs": [_outcome(server, job) for job in ({"id": compiled.id}, succeeded, failed)],
        "binary_job": {"id": binary.id, "answers": dict(binary.result(timeout=60))},
    }


def _interrupt_jobs(server, client, feeds):
    """Leaves one job running and two queued. A server that is stopping accepts jobs, but starts none."""
    other = inputs(seed=2)
    answers = [dict(client.infer("m", feeds)), dict(client.infer("m", other, version=2))]
    for worker in server.workers():
        worker.suspend()
    running = client.submit("m", feeds)
    wait_for(lambda: running.status()["state"] == "running")
    server.process.terminate()
    wait_for(lambda: not client.ready())

    queued = client.submit("m", other, version=2)
    compiling = client.compile("fresh", "model.onnx", precision="fp32", calibration="calibration.npz")
    cancelled = client.submit("m", feeds).cancel()
    record = {
        "cancelled_job": _outcome(server, cancelled),
        "unfinished_jobs": [
            {"id": job.id, "answers": answer} for job, answer in zip((running, queued), answers, strict=True)
        ],
        "compile_job": {"id": compiling.id, "answers": stock_answers("model.onnx", feeds)},
        "jobs": server.get("/v2/jobs").ok()["jobs"],
    }
    assert [job.status()["state"] for job in (running, queued, compiling)] == ["running", "queued", "queued"]
    server.kill()
    return record


def _outcome(server, job):
    result = server.result(job)
    return {"job": server.job(job), "status": result.status, "result": result.json}
