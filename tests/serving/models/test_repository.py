"""Uploading, pinning, unloading and deleting versions. The factor of each bundle says which one answered."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from onnx.external_data_helper import set_external_data

from support import bundles
from support.server import Server, steady_load, wait_for

X = {"x": np.ones((1, 3), np.float32)}
R = "/v2/repository/models"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    bundles.scale(folder / "models/served.lowbit", 7)
    (folder / "models/broken.lowbit").write_bytes(b"PK")
    with Server(folder, "models", "--workers", 1) as running:
        yield running


@pytest.fixture
def times(tmp_path):
    return lambda factor: bundles.scale(tmp_path / f"times{factor}.lowbit", factor)


def factor(server, model):
    return server.infer(model, X)["y"][0, 0]


def test_a_models_life(server, times):
    assert server.upload("m", times(2)).ok()["version"] == "1"
    entry = server.upload("m", times(3)).ok()
    assert entry.items() >= {"version": "2", "state": "READY", "default": True, "uploaded": True}.items()
    assert (factor(server, "m"), factor(server, "m/versions/1")) == (3, 2)
    assert server.upload("m", times(2)).ok()["version"] == "1"
    assert server.get(f"{R}/m/versions/2").body == times(3).read_bytes()

    pinned = server.change("m", "load", version=1).ok()
    assert pinned == {"name": "m", "versions": ["1", "2"], "default_version": "1", "pinned": True}
    assert factor(server, "m") == 2
    server.call("DELETE", f"{R}/m/versions/1").expect(409, "conflict", "pinned")
    server.change("m", "unload", version=1).expect(409, "conflict", "pinned")
    assert factor(server, "m") == 2
    server.change("m", "load", version=9).expect(404, "not_found", "[1, 2]")
    assert not server.change("m", "load").ok()["pinned"]

    assert server.call("DELETE", f"{R}/m/versions/2").ok()["versions"] == ["1"]
    server.get(f"{R}/m/versions/2").expect(404, "not_found")
    assert server.upload("m", times(4)).ok()["version"] == "3"  # a number is never used again
    assert server.change("m", "unload").ok()["versions"] == []
    assert {entry["reason"] for entry in server.index("m").values()} == {"unloaded"}
    server.infer("m", X).expect(404, "not_found")


def test_a_bad_upload_changes_nothing(server, times, tmp_path):
    good = times(5).read_bytes()
    unloadable = bundles.scale(tmp_path / "bad", graph=b"not a graph").read_bytes()
    for body in (b"", good[:-100], good.replace(b"factor", b"FACTOR"), unloadable):
        server.call("PUT", f"{R}/served", body).expect(400, "invalid_bundle")
    assert list(server.index("served")) == [1]
    assert factor(server, "served") == 7
    wait_for(lambda: not list(server.data_dir.glob("staging/[!.]*")))


def test_an_uploaded_bundle_cannot_make_a_worker_read_a_file(server, tmp_path):
    np.ones(3, np.float32).tofile(private := server.data_dir.parent / "private.bin")
    for location in (private.name, str(private)):
        model = bundles.adding(np.zeros(3, np.float32))
        set_external_data(model.graph.initializer[0], location, 0, 12)
        model.graph.initializer[0].ClearField("raw_data")
        bundle = bundles.of(tmp_path / "reader", model)
        server.upload("reader", bundle).expect(400, "invalid_bundle", "reader.lowbit", "outside the model")


@pytest.mark.parametrize("name", ["..", "%2E%2E", ".hidden", "a%5Cb", "a%00b", "a%0Ab", "stats", "n" * 201])
def test_names_stay_inside_the_data_folder(server, times, name):
    server.upload(name, times(2)).expect(400, "invalid_input")
    assert server.upload(f"..%2F{name}", times(2)).status in (404, 405)


def test_served_files_are_never_changed_and_a_broken_one_is_explained(server):
    server.call("DELETE", f"{R}/served/versions/1").expect(409, "conflict", "served path")
    entry = server.index("broken")[1]
    assert entry["state"] == "UNAVAILABLE"
    assert "broken.lowbit is damaged" in entry["reason"]
    server.change("absent", "load").expect(404, "not_found")
    server.change("served", "load", version="one").expect(400, "invalid_input")
    server.change("served", "load", config="{}").expect(400, "invalid_input", "config")


def test_triton_manages_the_repository(server):
    with triton.InferenceServerClient(server.address) as client:
        client.unload_model("served")
        assert not client.is_model_ready("served")
        client.load_model("served")
        assert ("served", "READY") in {(e["name"], e["state"]) for e in client.get_model_repository_index()}


def test_uploads_at_once_take_different_numbers(server, times):
    with ThreadPoolExecutor(2) as threads:
        entries = list(threads.map(lambda path: server.upload("race", path).ok(), [times(2), times(3)]))
    assert [factor(server, f"race/versions/{entry['version']}") for entry in entries] == [2, 3]


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_swaps_and_roll_backs_under_load_fail_no_request(server, times, rounds):
    name = f"swapped{rounds}"
    server.upload(name, times(1)).ok()

    def call():
        answer = server.infer(name, X)
        assert answer["y"][0, 0] == int(answer.json["model_version"])

    with steady_load(call) as answers:
        for version in range(2, rounds + 2):
            server.upload(name, times(version)).ok()
            assert factor(server, name) == version
            server.change(name, "load", version=version - 1).ok()
            assert factor(server, name) == version - 1
            server.change(name, "load").ok()
            server.call("DELETE", f"{R}/{name}/versions/{version - 1}").ok()
    assert len(answers) > rounds


@pytest.mark.slow
def test_uploads_pins_and_unloads_survive_a_kill(tmp_path, times):
    with Server(tmp_path) as first:
        for number in (1, 2, 3):
            first.upload("m", times(number)).ok()
        first.change("m", "load", version=1).ok()
        first.change("m", "unload", version=2).ok()
        first.kill()
    with Server(tmp_path) as second:
        assert factor(second, "m") == 1
        assert [entry["state"] for entry in second.index("m").values()] == ["READY", "UNAVAILABLE", "READY"]
