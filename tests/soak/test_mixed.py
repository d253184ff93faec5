"""Ten minutes of inference, jobs, compiles, swaps and variable writes at once, with every answer checked."""

import contextlib
import itertools
import os
import time

import numpy as np
import psutil
import pytest

from support import bundles
from support.bundles import TABLE, lookup_feeds
from support.server import Server, binary_request, steady_load

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
X = np.array([[1, 2, 3]], np.float32)
MB = 1e6
# How far the last quarter's median may be above the second's. The first is for caches and pools to fill.
ALLOWED_GROWTH = {"server_mb": 3, "worker_mb": 3, "disk_mb": 3, "open_files": 4, "threads": 2}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS + 300)]


class Traffic:
    """Version N of ``scale`` multiplies by N, and write N to ``shift`` makes it add N."""

    def __init__(self, server, folder):
        self.server = server
        self.folder = folder
        self.random = np.random.default_rng(0)
        self.versions = itertools.count(2)
        self.offset = 1

    def infer(self):
        self._check_scale(self.server.infer("scale", {"x": X}))
        x = np.repeat(X, self.random.integers(1, 2000), axis=0)
        written = self.offset
        (offset,) = np.unique(self.server.post("shift", *binary_request({"x": x}))["y"] - x)
        assert written <= offset <= self.offset + 1

    def misbehave(self):
        self.server.infer("lookup", lookup_feeds(len(TABLE))).expect(400, "inference_failed")
        self.server.post("lookup", b"{").expect(400, "invalid_input")
        self.server.begin_infer("lookup", lookup_feeds(1, 20_000)).close()
        self.server.begin("PUT", "/v2/repository/models/cut", b"PK", {"Content-Length": "99"}).close()
        assert self.server.infer("lookup", lookup_feeds(2))["y"] == TABLE[2]
        time.sleep(0.05)

    def run_jobs(self):
        jobs = [self.server.submit("scale", {"x": X}).ok(202) for _ in range(4)]
        self.server.call("DELETE", f"/v2/jobs/{jobs.pop()['id']}").ok()
        for job in jobs:
            self._check_scale(self.server.result(job))

    def compile(self):
        weights = self.random.normal(size=3).astype(np.float32)
        model = bundles.adding(weights).SerializeToString()
        job = self.server.compile("added", model=model, options={"precision": "fp32"}).ok(202)
        while self.server.job(job, wait=30)["finished_at"] is None:
            pass
        version = self.server.result(job).ok()["model_version"]
        np.testing.assert_array_equal(self.server.infer("added", {"x": X})["y"], X + weights)
        self._delete("added", version)
        time.sleep(10)

    def swap(self):
        version = next(self.versions)
        self.server.upload("scale", bundles.scale(self.folder / "next.lowbit", version)).ok()
        self.server.change("scale", "load", version=version - 1).ok()
        time.sleep(1)
        self.server.change("scale", "load").ok()
        self._delete("scale", version - 1)
        time.sleep(1)

    def write(self):
        self.server.write("shift", "offset", {"x": np.full(3, self.offset + 1, np.float32)}).ok()
        self.offset += 1
        time.sleep(0.05)

    def observe(self):
        for path in ("/metrics", "/v2/health/ready", "/v2/models/stats", "/v2/jobs"):
            assert self.server.get(path).status == 200
        time.sleep(0.5)

    def _check_scale(self, answer):
        np.testing.assert_array_equal(answer["y"], X * int(answer.json["model_version"]))

    def _delete(self, name, version):
        self.server.call("DELETE", f"/v2/repository/models/{name}/versions/{version}").ok()


def measure(server, lasting_workers):
    process = psutil.Process(server.process.pid)
    disk_bytes = 0
    for folder, _, names in os.walk(server.data_dir):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                disk_bytes += os.lstat(f"{folder}/{name}").st_size
    return {
        "server_mb": process.memory_info().rss / MB,
        "worker_mb": sum(worker.memory_info().rss for worker in lasting_workers) / MB,
        "disk_mb": disk_bytes / MB,
        "open_files": sum(each.num_fds() for each in (process, *lasting_workers)),
        "threads": sum(each.num_threads() for each in (process, *lasting_workers)),
    }


def test_a_long_mixed_run_has_no_error_and_no_growth(tmp_path, show):
    bundles.shift(tmp_path / "models/shift.lowbit")
    bundles.slow_lookup(tmp_path / "models/lookup.lowbit")
    options = ("--watch", "--job-ttl-seconds", 30, "--idle-seconds", "inf")
    with Server(tmp_path, "models", *options) as server:
        lasting_workers = server.workers()
        server.upload("scale", bundles.scale(tmp_path / "next.lowbit", 1)).ok()
        traffic, samples = Traffic(server, tmp_path), []
        clients = dict(infer=3, misbehave=1, run_jobs=1, compile=1, swap=1, write=1, observe=1)  # noqa: C408
        with contextlib.ExitStack() as stack:
            rounds = {
                name: stack.enter_context(steady_load(getattr(traffic, name), count, SECONDS + 300))
                for name, count in clients.items()
            }
            for _ in range(int(SECONDS)):
                time.sleep(1)
                samples.append(measure(server, lasting_workers))

        quarters = {
            name: [round(float(np.median(part)), 1) for part in np.array_split([s[name] for s in samples], 4)]
            for name in ALLOWED_GROWTH
        }
        show(**{f"{name}_rounds": len(done) for name, done in rounds.items()}, **quarters)
        assert all(rounds.values())
        for name, allowed in ALLOWED_GROWTH.items():
            assert quarters[name][3] - quarters[name][1] <= allowed, name
        assert server.metric("lowbit_worker_deaths_total") == 0
        assert not [entry for entry in server.log() if entry["level"] != "info"]
