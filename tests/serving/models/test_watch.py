"""Two servers that share their folders, and follow them with --watch."""

import numpy as np
import pytest

from support import bundles
from support.server import Server, wait_for

X = {"x": np.ones((1, 3), np.float32)}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watch")
    (folder / "models").mkdir()
    options = (folder / "models", "--data-dir", folder / "data", "--watch", "--watch-seconds", 0.1)
    with Server(folder / "a", *options) as one, Server(folder / "b", *options) as other:
        yield one, other, folder / "models"


def converges(server, model, value):
    return wait_for(lambda: (answer := server.infer(model, X)).status == 200 and answer["y"][0, 0] == value)


def test_a_served_file_is_added_replaced_damaged_and_removed(replicas):
    server, _, models = replicas
    path = bundles.scale(models / "file.lowbit", 2)
    assert converges(server, "file", 2)
    bundles.scale(path, 3)
    assert converges(server, "file", 3)
    path.write_bytes(b"half a copy")
    wait_for(lambda: "damaged" in server.index("file")[1]["reason"])
    assert server.infer("file", X)["y"][0, 0] == 3
    path.unlink()
    wait_for(lambda: server.infer("file", X).status == 404)


def test_uploads_pins_and_variables_reach_the_other_replica(replicas, tmp_path):
    one, other, _ = replicas
    one.upload("m", bundles.shift(tmp_path / "shift")).ok()
    assert converges(other, "m", 2)
    other.write("m", "offset", {"x": np.full(3, 10, np.float32)}).ok()
    assert converges(one, "m", 11)
    assert other.upload("m", bundles.scale(tmp_path / "scale", 5)).ok()["version"] == "2"
    assert converges(one, "m", 5)
    one.change("m", "load", version=1).ok()
    assert converges(other, "m", 11)


def test_a_staged_version_is_staged_on_every_replica(replicas, tmp_path):
    one, other, _ = replicas
    one.upload("s", bundles.scale(tmp_path / "first", 2)).ok()
    one.upload("s?default=false", bundles.scale(tmp_path / "second", 3)).ok()
    assert converges(other, "s/versions/2", 3)
    assert converges(other, "s", 2)
    assert other.index("s")[2]["staged"]


def test_the_cache_loses_a_copy_that_another_server_left(replicas, tmp_path):
    left = bundles.scale(replicas[2].parent / f"data/cache/{'0' * 64}.lowbit")
    wait_for(lambda: not left.exists())
