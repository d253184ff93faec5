"""A full disk, or kill -9 in the middle of a change, leaves the old state whole."""

import contextlib
import http.client
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import bundles
from support.server import Server, steady_load, wait_for

X = {"x": np.zeros((1, 3), np.float32)}
MOUNT = 'mkdir lowbit-data && mount -t tmpfs -o size=8m tmpfs lowbit-data && exec "$@"'
ON_A_SMALL_DISK = ("unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh")


def offset(value):
    return {"x": np.full(3, value, np.float32)}


@pytest.fixture
def small(tmp_path):
    """A server whose data folder is a file system of 8 MB, and that folder as we can reach it."""
    probe = shutil.which("unshare") and subprocess.run([*ON_A_SMALL_DISK, "true"], cwd=tmp_path, check=False)
    if not probe or probe.returncode:
        pytest.skip("a small disk needs unshare, and user namespaces")
    with Server(tmp_path / "server", "--workers", 1, wrapper=ON_A_SMALL_DISK) as server:
        yield server, Path(f"/proc/{server.process.pid}/cwd/lowbit-data")


def fill(path):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        for _ in range(4096):
            file.write(bytes(4096))


def test_a_full_disk(small, tmp_path):
    server, data = small
    server.upload("m", bundles.shift(tmp_path / "first")).ok()
    server.write("m", "offset", offset(5)).ok()
    job = server.submit("m", X).ok(202)
    server.result(job).ok()

    fill(data / "filler")
    second = bundles.shift(tmp_path / "second", 2)
    for refused in (
        server.upload("m", second),
        server.compile("m", model=bundles.adding(np.ones(3, np.float32)).SerializeToString()),
        server.write("m", "offset", offset(6)),
        server.call("DELETE", "/v2/models/m/variables/offset"),
        server.change("m", "unload"),
        server.submit("m", {"x": np.zeros((100_000, 3), np.float32)}),
    ):
        refused.expect(507, "storage_failed", "data folder")
    assert list(server.index("m")) == [1]
    assert server.infer("m", X)["y"][0, 0] == server.result(job)["y"][0, 0] == 5

    (data / "filler").unlink()
    server.write("m", "offset", offset(6)).ok()
    assert server.result(server.submit("m", X).ok(202))["y"][0, 0] == 6
    assert server.upload("m", second).ok()["version"] == "2"


def test_a_result_too_large_for_the_disk_fails_alone(small, tmp_path):
    server, _ = small
    server.upload("ones", bundles.ones(tmp_path / "ones")).ok()
    # The second would fit in SQLite's log, and then fill the disk on its way into the database.
    jobs = [server.submit("ones", {"size": [size]}).ok(202) for size in (3_000_000, 1_300_000, 1000)]
    for job in jobs[:2]:
        server.result(job).expect(507, "storage_failed", "result", "make room")
    assert server.result(jobs[2])["y"].sum() == 1000
    assert server.result(server.submit("ones", {"size": [200_000]}).ok(202))["y"].sum() == 200_000


@pytest.mark.slow
def test_a_disk_that_fills_during_a_compile(small):
    server, data = small
    model = bundles.adding(
        np.random.default_rng(0).random((400_000, 3), np.float32)
    )  # fits once, but not twice
    server.result(server.compile("m", model=model.SerializeToString()).ok(202)).expect(507, "storage_failed")
    assert not server.index("m")
    wait_for(lambda: not [*data.glob("compiles/*"), *data.glob("staging/[!.]*")])


@pytest.mark.slow
def test_a_kill_during_an_upload_and_variable_writes(tmp_path):
    written = []

    def write():
        with contextlib.suppress(OSError, http.client.HTTPException):
            written.append(server.write("m", "offset", offset(len(written) + 1)).ok())

    with Server(tmp_path, bundles.shift(tmp_path / "m.lowbit")) as server:
        headers = {"Content-Length": str(8 << 20)}
        with contextlib.closing(server.begin("PUT", "/v2/repository/models/m", bytes(4 << 20), headers)):
            wait_for(lambda: any(path.stat().st_size for path in server.data_dir.glob("staging/*/m.lowbit")))
            with steady_load(write, clients=1):
                wait_for(lambda: len(written) > 10)
                server.kill()
    with Server(tmp_path, "m.lowbit") as server:
        assert list(server.index("m")) == [1]
        assert set(server.infer("m", X)["y"][0]) in ({len(written)}, {len(written) + 1})
        assert not list(server.data_dir.glob("staging/[!.]*"))


@pytest.mark.slow
def test_a_value_whose_file_was_deleted_is_explained_and_can_be_written_again(tmp_path):
    value, route = {"x": np.full(3, 5, np.float32)}, "/v2/models/m/variables/offset"
    with Server(tmp_path, bundles.shift(tmp_path / "m.lowbit")) as server:
        server.write("m", "offset", value).ok()
        (file,) = server.data_dir.rglob("*.bin")
        file.unlink()
        server.get(route).expect(507, "storage_failed", "write it again")
        server.write("m", "offset", value).ok()
        np.testing.assert_array_equal(server.get(route)["x"], value["x"])
