"""lowbit, installed by pip into an empty environment outside the checkout, compiles and serves."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "LOWBIT"))}
WIDTH = 256


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A git repository of the checkout's files as they are now, without the ignored ones."""
    folder = tmp_path / "repository"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in names.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test", cwd=folder)
    return folder


def from_wheel(repository):
    run(sys.executable, "-m", "build", cwd=repository)  # By way of the sdist, so that it is checked too.
    (wheel,) = (repository / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"lowbit"}
    return str(wheel)


def from_git_url(repository):
    return f"git+{repository.as_uri()}"


def save_linear_model(weight, path):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", WIDTH]) for name in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "linear", [x], [y], [numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def serve_one_request(lowbit, bundle, x):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v2/models/{bundle.stem}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]}
    command = [lowbit, "serve", bundle, "--port", str(port)]
    with subprocess.Popen(command, cwd=bundle.parent, env=ENVIRONMENT) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "the server stopped"
                with suppress(OSError), opener.open(f"{url}/ready", timeout=5):
                    break
                time.sleep(0.1)
            with opener.open(f"{url}/infer", json.dumps(body).encode(), timeout=30) as reply:
                (output,) = json.load(reply)["outputs"]
        finally:
            server.terminate()
    return np.reshape(output["data"], output["shape"])


@pytest.mark.parametrize("requirement", [from_wheel, from_git_url])
def test_installed_package_compiles_and_serves(requirement, repository, tmp_path):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    run(programs / "pip", "install", "--no-compile", requirement(repository), cwd=tmp_path)
    shutil.rmtree(repository)
    home = run(programs / "python", "-c", "import lowbit; print(lowbit.__file__)", cwd=tmp_path)
    assert Path(home.strip()).is_relative_to(programs.parent)

    rng = np.random.default_rng(0)
    weight, x = (rng.standard_normal((rows, WIDTH), np.float32) for rows in (WIDTH, 3))
    source, bundle = tmp_path / "linear.onnx", tmp_path / "linear.lowbit"
    save_linear_model(weight, source)
    run(programs / "lowbit", "compile", source, "-o", bundle, "--precision", "fp8", cwd=tmp_path)
    assert bundle.stat().st_size < weight.nbytes / 2

    y = serve_one_request(programs / "lowbit", bundle, x)
    # Rounding to three mantissa bits costs about 2.7%.
    assert np.linalg.norm(y - x @ weight) < 0.04 * np.linalg.norm(x @ weight)
