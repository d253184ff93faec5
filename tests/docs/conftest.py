"""What the examples in the reference pages may assume.

Their folder has model.onnx (y[n, 3] = x[n, 3] @ W), model.lowbit and calibration.npz. The server has `m`,
which is that model with W as a variable, and `matmul-add` as `make run` builds it.
"""

import shutil

import numpy as np
import onnx
import pytest

import lowbit
from docs.reader import run_lowbit
from lowbit_client import Client
from support.server import Server


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        model (float[n, 3] x) => (float[n, 3] y) { y = MatMul(x, W) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((3, 3), np.float32), "W"))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "calibration.npz", x=rng.standard_normal((64, 3), np.float32))
    lowbit.compile(model, folder / "model.lowbit")
    return folder


@pytest.fixture(scope="session")
def shared_server(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    lowbit.compile(files / "model.onnx", folder / "m.lowbit", precision="fp8", variable="W")
    shape = "--channels 1 --rows 2 --depth 2 --columns 2"
    run_lowbit(f"lowbit example matmul-add {shape} -o '{folder}/matmul-add.lowbit'")
    with Server(folder, "m.lowbit", "matmul-add.lowbit", "--workers", 1) as running:
        yield running


@pytest.fixture
def server(shared_server, files, tmp_path, monkeypatch):
    """Moves into a fresh copy of the folder. Afterwards, all jobs must succeed, and changes are undone."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader"))
    with Client(shared_server.url) as client:
        earlier = {status["id"] for status in client.jobs()}
        yield shared_server
        jobs = [client.job(status["id"]) for status in client.jobs() if status["id"] not in earlier]
        ended = [job.status(wait=150) for job in jobs]
        for name in {entry["name"] for entry in client.index()}:
            client.load(name)
        for entry in client.index():
            if entry["uploaded"]:
                client.delete(entry["name"], version=entry["version"])
        client.reset_variable("m", "W")
    assert [status for status in ended if status["state"] not in ("succeeded", "cancelled")] == []
